"""TF32 products around the loop, asked of cuBLAS one call at a time.

PyTorch has only a process-wide switch for them, which would also round what other threads multiply meanwhile.
"""

import ctypes
from collections.abc import Callable
from ctypes import c_int, c_void_p
from functools import cache

import torch
from torch import Tensor

from rnnc.backends.torch.support import cast
from rnnc.errors import BackendError

_AS_IT_IS, _TRANSPOSED = 0, 1
_FLOAT32, _FAST_TF32, _DEFAULT_ALGORITHM = 0, 77, -1
_ONE, _ZERO = ctypes.byref(ctypes.c_float(1)), ctypes.byref(ctypes.c_float(0))
_MATRIX = (c_void_p, c_int, c_int)
"""Address, element type, and the distance between columns."""
GEMM = ctypes.CFUNCTYPE(c_int, c_void_p, *[c_int] * 5, c_void_p, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX, c_int, c_int)


@cache
def _gemm() -> Callable[..., int]:
    """From the cuBLAS that PyTorch has loaded."""
    return GEMM(("cublasGemmEx", ctypes.CDLL(torch._C.__file__)))


def _operand(matrix: Tensor) -> tuple[Tensor, int, int]:
    """What gives cuBLAS, which reads by columns, the transpose of `matrix`: memory, an operation and a distance."""
    (rows, columns), (down, across) = matrix.shape, matrix.stride()
    if across == 1 and columns <= down < 2**31:
        return matrix, _AS_IT_IS, down
    if down == 1 and rows <= across < 2**31:
        return matrix, _TRANSPOSED, across
    return matrix.contiguous(), _AS_IT_IS, columns


def _multiply(left: Tensor, right: Tensor, out: Tensor) -> Tensor:
    (rows, depth), columns = left.shape, right.shape[1]
    if max(rows, depth) >= 2**31:
        raise BackendError("cuBLAS takes fewer than 2^31 rows times steps")
    (a, a_operation, a_distance), (b, b_operation, b_distance) = _operand(right), _operand(left)
    status = _gemm()(
        torch.cuda.current_blas_handle(),  # for the current device and stream
        *(a_operation, b_operation, columns, rows, depth),
        *(_ONE, a.data_ptr(), _FLOAT32, a_distance, b.data_ptr(), _FLOAT32, b_distance),
        *(_ZERO, out.data_ptr(), _FLOAT32, columns),
        *(_FAST_TF32, _DEFAULT_ALGORITHM),
    )
    if status:
        raise BackendError(f"cublasGemmEx failed with status {status}")
    return out


def matmul(vectors: Tensor, matrix: Tensor) -> Tensor:
    depth, columns = matrix.shape
    out = matrix.new_empty((*vectors.shape[:-1], columns))
    return _multiply(cast(vectors, matrix.dtype).reshape(-1, depth), matrix, out)


def outer(left: Tensor, right: Tensor, like: Tensor, out: Tensor | None = None) -> Tensor:
    left, right = (cast(side, like.dtype).flatten(0, -2) for side in (left, right))
    return _multiply(left.t(), right, right.new_empty((left.shape[1], right.shape[1])) if out is None else out)
