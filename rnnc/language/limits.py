"""What a spec may ask for. Each limit is far above real use and is checked before the work that it guards."""

MAX_CHARACTERS = 1 << 20
MAX_NESTING = 40
MAX_LAYERS = 10_000
MAX_SIZE = 1 << 24
MAX_PARAMETERS = 1 << 34
MAX_NUMBER = 3.4e38
"""Kernels compute in float32."""
