"""The PyTorch backend: any device and dtype, and differentiable by autograd to any order."""
