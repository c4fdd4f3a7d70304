"""The Triton backend: each layer's whole time loop as one persistent GPU kernel."""
