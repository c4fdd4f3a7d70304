"""Backends turn a Launch into something that runs. Importing this package imports neither torch nor Triton."""
