"""Pointwise functions on float32 tiles. All of them pass NaN on, as PyTorch's do."""

import triton
import triton.language as tl

from rnnc.kernels.product import INTERPRETED


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """Triton's own exp and division take three times the instructions, to keep numbers below 1e-38."""
    if INTERPRETED:
        return 1.0 / (1.0 + tl.exp(-x))
    else:
        PTX: tl.constexpr = "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 0f3F800000; rcp.approx.ftz.f32 $0, $0;"
        return tl.inline_asm_elementwise(PTX, "=f,f", [-1.4426950408889634 * x], tl.float32, True, 1)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the exponential form cancels, so a series takes over there."""
    square = x * x
    series = x + x * square * (-1.0 / 3.0 + square * (2.0 / 15.0 - square * (17.0 / 315.0)))
    return tl.where(square < 0.04, series, 2.0 * sigmoid(2.0 * x) - 1.0)


@triton.jit
def fast_tanh(x: tl.tensor) -> tl.tensor:
    """One instruction, good to about 5e-4: for 16-bit models only."""
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def fast_sigmoid(x: tl.tensor) -> tl.tensor:
    return 0.5 * fast_tanh(0.5 * x) + 0.5


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return maximum(x, 0.0)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """For a small tail, 1 + tail rounds, so a series stands in for the logarithm."""
    tail = tl.exp(-tl.abs(x))
    series = tail * (1.0 - tail * (0.5 - tail * (1.0 / 3.0 - tail * 0.25)))
    return relu(x) + tl.where(tail < 0.03, series, tl.log(1.0 + tail))


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    series = x * (1.0 + x * (0.5 + x * (1.0 / 6.0 + x * (1.0 / 24.0 + x * (1.0 / 120.0)))))
    return tl.where(tl.abs(x) < 0.15, series, tl.exp(x) - 1.0)
