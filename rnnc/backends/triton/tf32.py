"""TF32 products around the loop, asked of cuBLAS one call at a time.

PyTorch has only a process-wide switch for them, which would also round what other threads multiply meanwhile.
"""

import ctypes
from collections.abc import Callable
from ctypes import c_int, c_longlong, c_void_p
from functools import cache
from typing import Any

import torch
from torch import Tensor

from rnnc.backends.torch.support import cast
from rnnc.errors import BackendError

_AS_IT_IS, _TRANSPOSED = 0, 1
_FLOAT32, _FAST_TF32, _DEFAULT_ALGORITHM = 0, 77, -1
_ONE, _ZERO = ctypes.byref(ctypes.c_float(1)), ctypes.byref(ctypes.c_float(0))
_MATRIX = (c_void_p, c_int, c_int)
"""Address, element type, and the distance between columns."""
_NAMES = {False: "cublasGemmEx", True: "cublasGemmStridedBatchedEx"}


def prototype(is_batch: bool) -> Callable[..., Any]:
    """A batch has a distance between the matrices of each operand too, and their count."""
    matrix = *_MATRIX, *[c_longlong] * is_batch
    operands = c_void_p, *matrix, *matrix, c_void_p, *matrix
    return ctypes.CFUNCTYPE(c_int, c_void_p, *[c_int] * 5, *operands, *[c_int] * is_batch, c_int, c_int)


@cache
def _gemm(is_batch: bool) -> Any:
    """From the cuBLAS that PyTorch has loaded."""
    return prototype(is_batch)((_NAMES[is_batch], ctypes.CDLL(torch._C.__file__)))


def _operand(matrix: Tensor) -> tuple[Tensor, int, int]:
    """What gives cuBLAS, which reads by columns, the transpose of `matrix`: memory, an operation and a distance."""
    (*_, rows, columns), (*_, down, across) = matrix.shape, matrix.stride()
    if across == 1 and columns <= down < 2**31:
        return matrix, _AS_IT_IS, down
    if down == 1 and rows <= across < 2**31:
        return matrix, _TRANSPOSED, across
    return matrix.contiguous(), _AS_IT_IS, columns


def batched(left: Tensor, right: Tensor, out: Tensor) -> Tensor:
    """Of two matrices, or of two batches of them. The columns of `out` lie next to each other."""
    (*count, rows, depth), columns = left.shape, right.shape[-1]
    if max(rows, depth) >= 2**31:
        raise BackendError("cuBLAS takes fewer than 2^31 rows times steps")
    (a, a_operation, a_distance), (b, b_operation, b_distance) = _operand(right), _operand(left)
    gemm = _gemm(is_batch := bool(count))
    status = gemm(
        torch.cuda.current_blas_handle(),  # for the current device and stream
        *(a_operation, b_operation, columns, rows, depth),
        *(_ONE, a.data_ptr(), _FLOAT32, a_distance, *a.stride()[:-2]),
        *(b.data_ptr(), _FLOAT32, b_distance, *b.stride()[:-2]),
        *(_ZERO, out.data_ptr(), _FLOAT32, max(columns, out.stride(-2)), *out.stride()[:-2]),
        *(*count, _FAST_TF32, _DEFAULT_ALGORITHM),
    )
    if status:
        raise BackendError(f"{_NAMES[is_batch]} failed with status {status}")
    return out


def matmul(vectors: Tensor, matrix: Tensor) -> Tensor:
    depth, columns = matrix.shape
    out = matrix.new_empty((*vectors.shape[:-1], columns))
    batched(cast(vectors, matrix.dtype).reshape(-1, depth), matrix, out.view(-1, columns))
    return out


def outer(left: Tensor, right: Tensor, like: Tensor, out: Tensor | None = None) -> Tensor:
    left, right = (cast(side, like.dtype).flatten(0, -2) for side in (left, right))
    return batched(left.t(), right, right.new_empty((left.shape[1], right.shape[1])) if out is None else out)
