"""TF32 is chosen for each product, and never loosens another thread's."""

import ctypes

import numpy as np
import pytest
import torch
from support import assert_matches_float64, assert_near, is_interpreted

from rnnc.backends.triton import tf32
from rnnc.bench.compare import error_against_float64
from rnnc.runtime.recurrence import compiled

pytestmark = pytest.mark.gpu
HAS_GPU = torch.cuda.is_available()


def by_columns(address, rows, columns, distance, transposed=False):
    if transposed:
        return by_columns(address, columns, rows, distance).T
    assert distance >= rows  # or cuBLAS refuses the call
    memory = np.ctypeslib.as_array((ctypes.c_float * (distance * (columns - 1) + rows)).from_address(address))
    return np.lib.stride_tricks.as_strided(memory, (rows, columns), (4, 4 * distance))


@pytest.fixture
def gemm_calls(monkeypatch):
    """Without a GPU, NumPy stands in for cublasGemmEx."""

    def gemm(handle, flip_a, flip_b, m, n, k, alpha, a, a_type, lda, b, b_type, ldb, beta, c, c_type, ldc, *how):
        assert [ctypes.c_float.from_address(factor).value for factor in (alpha, beta)] == [1, 0]
        by_columns(c, m, n, ldc)[:] = by_columns(a, m, k, lda, flip_a) @ by_columns(b, k, n, ldb, flip_b)
        return 0

    calls, function = [], tf32._gemm() if HAS_GPU else tf32.GEMM(gemm)
    monkeypatch.setattr(tf32, "_gemm", lambda: calls.append(torch.backends.cuda.matmul.fp32_precision) or function)
    if not HAS_GPU:
        monkeypatch.setattr(torch.cuda, "current_blas_handle", lambda: 0)
        monkeypatch.setattr("rnnc.backends.triton.run.SUPPORT", tf32.__name__)
    compiled.cache_clear()
    yield calls
    compiled.cache_clear()


def layouts(draw, rows, columns):
    yield draw(rows, columns)
    yield draw(columns, rows).t()
    yield draw(rows + 1, columns + 3)[1:, 2:-1]
    yield draw(columns + 3, rows + 1).t()[1:, 2:-1]
    yield draw(rows, 2 * columns)[:, ::2]
    yield draw(columns).expand(rows, columns)
    yield draw(1).expand(rows, columns)


@pytest.mark.parametrize("rows, depth, columns", [(6, 5, 7), (1, 5, 7), (6, 1, 7), (6, 5, 1), (1, 1, 1)])
def test_operands_in_any_layout(rows, depth, columns, triton_backend, gemm_calls):
    def draw(*shape):  # small whole numbers, which TF32 holds exactly
        return (4 * triton_backend.randn(*shape)).round()

    for left in layouts(draw, rows, depth):
        for right in layouts(draw, depth, columns):
            want = left.double() @ right.double()
            assert_near([tf32.matmul(left, right), tf32.outer(left.t(), right, left)], [want, want], 1e-6)


def test_training_leaves_the_process_wide_switch_alone(triton_backend, gemm_calls, no_bundles):
    model = triton_backend.compile("input 5 lstm(12, num_proj = 6) gru(4)")
    model.precision = "auto"
    assert_matches_float64(model, 3, 4, 1e-5 if is_interpreted() else 3e-3)
    assert gemm_calls and "tf32" not in gemm_calls


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
@pytest.mark.parametrize("switch", ["ieee", "tf32"])
def test_float32_follows_the_switch_for_rnns(switch, triton_backend, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", switch)
    model, x = triton_backend.compile("input 256 basic_lstm(256)"), triton_backend.randn(16, 8, 256)
    exact = error_against_float64(model, x)
    model.precision = "auto"
    assert exact < 2e-6 < error_against_float64(model, x) < 3e-3
    assert torch.backends.cuda.matmul.fp32_precision == switch
