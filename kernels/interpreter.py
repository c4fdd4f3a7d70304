"""What generated kernels need in order to run in Triton's interpreter."""

from collections.abc import Iterator

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, interpreter_builder


def _binary_op(left: TensorHandle, right: TensorHandle, op: np.ufunc) -> TensorHandle:
    """Triton's own gives a comparison the type of its operands, and in 3.9 then refuses a mask made from a scalar."""
    result = InterpreterBuilder.binary_op(interpreter_builder, left, right, op)
    return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


interpreter_builder.binary_op = _binary_op


def steps(start: tl.tensor, stop: tl.tensor, stride: tl.tensor | int = 1) -> Iterator[tl.tensor]:
    """Stands in for `range`, which there gives plain ints, and in Triton 3.6 refuses run-time bounds.

    A `while` loop would work in both places, but the compiler then converts the layout of each carried tile.
    """
    while start < stop:
        yield start
        start = start + stride
