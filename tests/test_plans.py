"""The planner, and the binaries that its plans compile to. This file is also the process that builds them."""

import json
import re
import sys

import pytest

from rnnc.language import check, source_of
from rnnc.listing import Listing, Setting
from rnnc.passes.plan import TARGETS, Arithmetic
from rnnc.passes.plan_cost import shared_bytes
from rnnc.passes.plan_registers import plan_registers, ranked_plans


def kernels(body, batch, dtype="bfloat16", target="cuda:90", ieee=False, gluon=False, **flags):
    network = check(source_of(f"model M {{ input 8 {body} }}"))
    setting = Setting(TARGETS[target], batch, Arithmetic(dtype, ieee), gluon=gluon, **flags)
    return [entry.kernel for entry in Listing(network, setting).entries]


MEASURED_BEST = {  # (batch, width): rows, units, warps, transposed
    (16, 64): (1, 64, 8, True),
    (32, 128): (1, 128, 8, True),
    (1, 256): (1, 8, 4, False),
    (64, 256): (8, 16, 8, False),
    (32, 512): (8, 16, 8, False),
    (256, 512): (32, 32, 8, True),
    (16, 1024): (16, 16, 4, True),
    (64, 1024): (32, 16, 4, True),
}


@pytest.mark.parametrize("batch, width", MEASURED_BEST)
def test_the_cost_model_picks_the_tiles_that_measured_best(batch, width):
    plan = kernels(f"basic_lstm({width})", batch)[0].layouts[0].plan
    assert (plan.rows, plan.block(width), plan.warps, plan.products[0].flip) == MEASURED_BEST[batch, width]


MEASURED_BEST_IN_REGISTERS = {  # (batch, width): rows, units and warps, forward and backward
    (32, 128): [(1, 128, 8), (1, 128, 8)],
    (1, 256): [(1, 32, 4), (1, 32, 8)],
    (64, 256): [(4, 32, 4), (2, 64, 8)],
    (32, 512): [(4, 32, 8), (4, 32, 8)],
    (64, 512): [(8, 32, 8), (8, 32, 8)],
    (16, 1024): [(8, 16, 8), (8, 16, 8)],
}


@pytest.mark.parametrize("batch, width", MEASURED_BEST_IN_REGISTERS)
def test_for_gluon_they_are_among_the_three_cheapest_of_their_form(batch, width):
    layers = kernels(f"basic_lstm({width})", batch, training=True)
    for kernel, measured in zip(layers, MEASURED_BEST_IN_REGISTERS[batch, width], strict=True):
        plans = [plan for (plan,) in ranked_plans([kernel.layouts[0].loop], batch, TARGETS["cuda:90"], 2)]
        alike = [p for p in plans if not p.cluster and not p.wide and p.products[0].group == 1]
        assert measured in [(p.rows, p.block(width), p.warps) for p in alike][:3]


def test_a_measured_search_tries_several_forms():
    (kernel,), device = kernels("basic_lstm(256)", 64), TARGETS["cuda:90"]
    tried = [plan_registers([kernel.layouts[0].loop], 64, device, Arithmetic("float16"), rank)[0] for rank in range(8)]
    assert {(plan.cluster, plan.wide) for plan in tried} == {(True, False), (False, False), (False, True)}


@pytest.mark.parametrize("gluon", [False, True])
@pytest.mark.parametrize("width", [37, 256, 650, 2048])
def test_few_kernels_serve_all_batch_sizes(width, gluon):
    by_batch = {batch: kernels(f"basic_lstm({width})", batch, gluon=gluon)[0] for batch in range(1, 300, 3)}
    assert len({kernel.source for kernel in by_batch.values()}) <= 9
    assert all(not k.exchanges or k.programs(k.tiles(batch, 132)) <= 132 for batch, k in by_batch.items())


def test_lengths_are_not_compiled_in():
    (kernel,) = kernels("gru(64)", 8)
    assert all(f'"{name}"' in kernel.source.split("do_not_specialize")[1] for name in ("batch", "length", "last"))


BUILDS = [
    ("basic_lstm(64)", 16, "float16", "cuda:90", False),
    ("basic_lstm(256)", 64, "bfloat16", "cuda:90", False),
    ("basic_lstm(512)", 256, "bfloat16", "cuda:90", False),
    ("basic_lstm(2048)", 64, "bfloat16", "cuda:90", False),
    ("basic_lstm(512)", 64, "bfloat16", "cuda:80", False),
    ("basic_lstm(650)", 20, "float32", "cuda:80", False),
    ("gru(37, activation = gelu)", 3, "float32", "cuda:80", True),
    ("gru(300, activation = softplus, reset_after = true)", 9, "float32", "cuda:90", True),
    ("bidirectional { lstm(1024, num_proj = 256, cell_clip = 3) }", 32, "float16", "cuda:86", False),
    ("layer_norm_lstm(512, recurrent_dropout = 0.1)", 32, "bfloat16", "cuda:90", False),
    ("slstm(384, heads = 4)", 32, "bfloat16", "cuda:80", False),
    ("min_gru(100) indrnn(100, elu)", 4, "float16", "cuda:90", False),
]


@pytest.mark.gpu
def test_kernels_build_for_real_gpus_within_their_resources():
    from support import run_python

    for case, registers, spilled, shared, estimate in json.loads(run_python(__file__)):
        assert registers > 0 and spilled <= 256, case
        assert shared <= estimate <= TARGETS[case[3]].shared_bytes, case


@pytest.mark.gpu
def test_a_loop_that_has_to_spill_uses_all_its_registers(tmp_path):
    from support import run_python

    (spec := tmp_path / "m.rnn").write_text("model M { input 8 basic_lstm(256) }")
    options = ["--target", "cuda:80", "--batch", "256", "--dtype", "bfloat16", "--training"]
    printed = run_python("-c", "from rnnc.cli import main; main()", "compile", spec, *options)
    ((registers, spilled),) = re.findall(r"_backward.py: .* (\d+) registers, (\d+) bytes spilled", printed)
    assert registers == "255" or spilled == "0"


if __name__ == "__main__":
    from rnnc.backends.triton.build import build

    rows = []
    for case in BUILDS:
        for kernel in kernels(*case, masked=True, training=True):
            device, layout = TARGETS[case[3]], kernel.layouts[0]
            binary, estimate = build(kernel, device), shared_bytes(layout.loop, layout.plan, device, layout.arithmetic)
            rows.append((case, binary.registers, binary.spilled_bytes, binary.shared_bytes, estimate))
    json.dump(rows, sys.stdout)
