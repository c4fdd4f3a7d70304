"""What generated kernels need in order to run in Triton's interpreter."""

from collections.abc import Iterator

import triton.language as tl


def steps(start: tl.tensor, stop: tl.tensor, stride: tl.tensor | int = 1) -> Iterator[tl.tensor]:
    """Stands in for `range`, which there gives plain ints, and in Triton 3.6 refuses run-time bounds.

    A `while` loop would work in both places, but the compiler then converts the layout of each carried tile.
    """
    while start < stop:
        yield start
        start = start + stride
