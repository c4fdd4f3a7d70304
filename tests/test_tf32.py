"""TF32 is chosen for each product, and never loosens another thread's."""

import ctypes

import numpy as np
import pytest
import torch
from support import assert_matches_float64, assert_near, is_interpreted

from rnnc.backends.torch.support import matmul_heads, outer_heads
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
    """Without a GPU, NumPy stands in for cuBLAS."""

    def gemm(handle, flip_a, flip_b, m, n, k, alpha, a, a_type, lda, b, b_type, ldb, beta, c, c_type, ldc, *how):
        assert [ctypes.c_float.from_address(factor).value for factor in (alpha, beta)] == [1, 0]
        by_columns(c, m, n, ldc)[:] = by_columns(a, m, k, lda, flip_a) @ by_columns(b, k, n, ldb, flip_b)
        return 0

    def strided(*given):
        a, b, c = given[7:11], given[11:15], given[16:20]
        for n in range(given[20]):
            one_a, one_b, one_c = ((address + 4 * n * apart, type, ld) for address, type, ld, apart in (a, b, c))
            gemm(*given[:7], *one_a, *one_b, given[15], *one_c)
        return 0

    calls = []
    functions = [tf32._gemm(n) if HAS_GPU else tf32.prototype(n)(own) for n, own in enumerate([gemm, strided])]
    monkeypatch.setattr(
        tf32, "_gemm", lambda n: calls.append(torch.backends.cuda.matmul.fp32_precision) or functions[n]
    )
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


@pytest.mark.parametrize("rows, depth, columns", [(6, 5, 7), (1, 5, 7), (6, 1, 7), (6, 5, 1), (1, 1, 1)])
def test_heads_in_one_call(rows, depth, columns, triton_backend, gemm_calls):
    x, g, matrix = (
        (4 * triton_backend.randn(*shape)).round()
        for shape in [(rows, 3 * depth + 2), (rows, 3 * columns), (depth, 3 * columns)]
    )
    x, whole = x[:, 1:-1], torch.block_diag(*matrix.double().chunk(3, 1))
    got = [matmul_heads(tf32.batched, v, matrix, 3, transposed) for v, transposed in ((x, False), (g, True))]
    got.append(outer_heads(tf32.batched, x, 3, x, g))
    outers = [left.t() @ right for left, right in zip(x.double().chunk(3, 1), g.double().chunk(3, 1), strict=True)]
    assert_near(got, [x.double() @ whole, g.double() @ whole.t(), torch.cat(outers, 1)], 1e-6)
    assert len(gemm_calls) == 3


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
