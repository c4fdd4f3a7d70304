"""The native CPU backend: each layer's whole time loop as vectorised, threaded machine code, through LLVM."""
