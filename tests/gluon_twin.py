"""kernels/gluon.py's interface in plain Triton, so that the interpreter can run the loops that are generated for it.

This tests those loops, their plans and their buffers. The Gluon code itself only runs on a GPU.
"""

import triton.language as tl

from rnnc.backends.source import load


def define(kernel):
    lines = [line for line in kernel.source.split("\n") if "triton.experimental" not in line]
    source = "\n".join(lines).replace("rnnc.kernels.gluon", __name__).replace("@gluon.jit", "@triton.jit")
    source = source.replace("gl.num_warps()", "0").replace("tl.float32, CELL", "tl.float32").replace("gl.", "tl.")
    return load(source)[kernel.name]


def cell_layout(*arguments):
    return None


def along(axis, size, cell):
    return tl.expand_dims(tl.arange(0, size), 1 - axis)


def hold_weights(packed, SIZE, GATES, BLOCK, UNITS, DEPTH, SPLIT):
    column = tl.arange(0, GATES * BLOCK)[None, :]
    return tl.load(packed + (column // BLOCK * UNITS + column % BLOCK) * DEPTH + tl.arange(0, SIZE)[:, None])


def publish(pointers, value):
    tl.store(pointers, value)


def collect(shared, SIZE, ROWS, DEPTH, SPLIT, DELAY):
    assert SIZE % (32 * SPLIT) == 0
    pointers = shared + tl.arange(0, ROWS)[:, None] * DEPTH + tl.arange(0, SIZE)[None, :]
    while tl.max((tl.load(pointers).to(tl.int16, bitcast=True) == -1).to(tl.int32)) != 0:
        tl.atomic_add(shared.to(tl.pointer_type(tl.int32)), 0)  # lets the other programs run
    return tl.load(pointers)


def from_registers(operands):
    joined = operands[0]
    if len(operands) > 1:
        halves = from_registers(operands[: len(operands) // 2]), from_registers(operands[len(operands) // 2 :])
        joined = tl.reshape(tl.permute(tl.join(*halves), (0, 2, 1)), (joined.shape[0], 2 * halves[0].shape[1]))
    return joined


def no_shares(split, columns, rows):
    return tl.zeros((rows, columns), tl.float32)


def add_product(shares, weights, operand):
    return shares + tl.sum(operand.to(tl.float32)[:, :, None] * weights.to(tl.float32)[None, :, :], 1)


def to_gates(shares, GATES, cell):
    by_gate = tl.reshape(shares, (shares.shape[0], GATES, shares.shape[1] // GATES))
    return tuple(tl.sum(tl.where(tl.arange(0, GATES)[None, :, None] == n, by_gate, 0.0), 1) for n in range(GATES))
