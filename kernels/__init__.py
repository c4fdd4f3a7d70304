"""Hand-written Triton that generated kernels call, shipped as `rnnc.kernels`."""
