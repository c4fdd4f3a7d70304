"""The native CPU backend's forms: threads, packing, memory and vector widths."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import llvmlite.binding as llvm
import pytest
import torch
from support import assert_matches_float64, assert_near, exact_copy, gradients

import rnnc
from rnnc.backends.cpu import buffers, emit, emit_bundle, machine, run
from rnnc.backends.cpu.functions import FUNCTIONS
from rnnc.ir.ops import OPS
from rnnc.listing import Listing, Setting

AVX2 = machine.machine_for("x86_64-unknown-linux-gnu", "haswell", "+avx2,+fma")
AVX512 = machine.machine_for(AVX2.triple, "skylake-avx512", "+avx512f,+avx512vl,+avx512bw")
NEON = machine.machine_for("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon")
HEADS = """
cell heads {  # blocks that are not square, two operands, and two counts of heads in one product
  state a: 64, b: 64
  wide = tanh(linear(a, b, num_units = 128, heads = 4) + linear(x, num_units = 128, name = from_x))
  a' = linear(wide, num_units = 64, heads = 2)
  b' = linear(wide, num_units = 64, heads = 4)
  output a' * b'
}
"""


def make(body):
    return rnnc.compile(f"{HEADS} model M {{ input 5 {body} }}", backend="cpu")


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    "body, batch, count, expected",
    [
        ("basic_lstm(70)", 1, 3, "3 threads that share out the units"),
        ("gru(130)", 3, 2, "2 threads that share out the units"),
        ("lstm(100, num_proj = 7, use_peepholes = true)", 2, 4, "4 threads that share out the units"),
        ("slstm(96, heads = 3)", 1, 2, "2 threads that share out the units"),
        ("sru(50)", 1, 2, "2 threads that share out the units"),
        ("layer_norm_lstm(40)", 3, 2, "2 threads that share out the rows"),
        ("bidirectional { gru(20, reset_after = true) }", 13, 3, "3 threads that share out the rows"),
        ("basic_rnn(33)", 150, 2, "2 threads that share out the rows"),
    ],
)
def test_threads(body, batch, count, expected, masked, threads):
    threads(count)
    length = 48 // -(-batch // count) + 3  # past the end of the first run of early products
    assert expected in assert_matches_float64(make(body), batch, length, 1e-5, masked)


@pytest.mark.parametrize("few", [0, 100])
@pytest.mark.parametrize("batch, count", [(1, 1), (1, 2), (7, 1)])
@pytest.mark.parametrize("body", ["lstm(70, num_proj = 19)", "gru(83)", "heads"])
def test_packed_and_unpacked_weights(body, batch, count, few, threads, monkeypatch):
    monkeypatch.setattr(run, "_FEW", few)
    threads(count)
    assert_matches_float64(make(body), batch, 3, 1e-5)


def test_memory_is_recycled_only_when_nothing_holds_it(monkeypatch):
    monkeypatch.setattr(buffers, "_idle", {})
    first = buffers.recycled(10, 100, 100)
    address, view = first.data_ptr(), first[3]
    del first
    second = buffers.recycled(10, 100, 100)
    del view
    assert second.data_ptr() != address == buffers.recycled(10, 99, 100).data_ptr()


@pytest.mark.parametrize("count", [1, 2])
def test_large_weights_are_packed_into_recycled_memory(count, threads, monkeypatch):
    monkeypatch.setattr(run, "_MOST_FROM_MALLOC", 0)
    monkeypatch.setattr(buffers, "_idle", {})
    threads(count)
    model, x = make("basic_lstm(70)"), torch.randn(3, 12, 5)
    for _ in range(2):
        with torch.no_grad():
            assert_near(model(x), exact_copy(model)(x.double()), 1e-5)
            for weight in model.parameters():
                weight.neg_()
    assert [len(blocks) for blocks in buffers._idle.values()] == [1]


def test_idle_memory_is_limited(monkeypatch):
    monkeypatch.setattr(buffers, "_idle", {})
    monkeypatch.setattr(buffers, "_MOST_IDLE", 1 << 20)
    held = [buffers.recycled(n, 100, 100) for n in range(40, 1, -1)]
    held.clear()
    assert 0 < sum(block.size for blocks in buffers._idle.values() for block in blocks) <= 1 << 20


def test_calls_in_flight_keep_their_own_saved_values():
    model, inputs = make("layer_norm_lstm(64)"), torch.randn(3, 16, 20, 5)
    apart = [gradients(model(x)[0], list(model.parameters())) for x in inputs]
    outputs = [model(x)[0] for x in inputs]
    assert_near([gradients(y, list(model.parameters())) for y in outputs], apart, 0)
    assert outputs[0].untyped_storage().resizable()


def test_results_do_not_depend_on_timing(threads):
    threads(2)
    model, x = make("gru(64)"), torch.randn(1, 200, 5)
    with torch.no_grad():
        first = model(x)[0]
        assert all(torch.equal(model(x)[0], first) for _ in range(100))


def test_calls_from_several_python_threads(threads):
    threads(2)
    model, inputs = make("basic_lstm(48)").freeze(), [torch.randn(n % 9 + 1, 30, 5) for n in range(60)]
    with ThreadPoolExecutor(4) as pool:
        assert_near(list(pool.map(model, inputs)), list(map(model, inputs)), 1e-6)


def test_one_thread_where_the_pool_cannot_be_reached(threads, monkeypatch):
    threads(2)
    monkeypatch.setattr(run, "has_thread_pool", lambda: False)
    assert "on 1 thread" in assert_matches_float64(make("gru(40)"), 9, 5, 1e-5)


@pytest.mark.skipif("+avx2" not in machine.host().features, reason="needs AVX2")
@pytest.mark.parametrize("lanes", [8, 4])
@pytest.mark.parametrize("body", ["lstm(37, num_proj = 9)", "layer_norm_gru(21, gelu)", "slstm(32, heads = 2)"])
def test_other_vector_widths(body, lanes, threads, monkeypatch):
    """AVX2 as it is, and NEON's shape of code on the same processor."""
    forced = machine.Machine("AVX2", AVX2.triple, AVX2.cpu, AVX2.features, lanes, 16 if lanes == 8 else 32)
    monkeypatch.setattr(machine, "host", lambda: forced)
    threads(2)
    for batch, length in [(1, 9), (2, 2), (5, 3), (11, 9)]:
        assert "AVX2" in assert_matches_float64(make(body), batch, length, 1e-5)


def loop_texts(body, processor, form):
    listing = Listing(make(body)._flow.network, Setting(masked=True, training=True))
    layouts = [run.NativeLoop(entry.launch.programs[0], False, False, processor).layout for entry in listing.entries]
    return [emit.module_text(layout, processor, form, True) for layout in layouts]


def assembly(module, processor):
    target = processor.target()
    target.set_asm_verbosity(True)
    return target.emit_assembly(llvm.parse_assembly(module))


@pytest.mark.parametrize("packs", [False, True])
def test_compiles_for_arm(packs):
    texts = loop_texts("layer_norm_lstm(37, recurrent_dropout = 0.1)", NEON, emit.Form(packs=packs))
    for text in (*texts, emit_bundle.module_text(NEON, frozenset([1]), not packs, True)):
        assert "fmla" in "".join(assembly(module, NEON) for module in text.modules())


@pytest.mark.parametrize(
    "processor", [AVX2, replace(AVX2, cpu="znver3"), AVX512, NEON], ids=lambda processor: processor.cpu
)
def test_register_tiles_do_not_spill(processor):
    """One sum on the stack halves the speed of a product."""
    texts = loop_texts("basic_lstm(64) gru(48, reset_after = true)", processor, emit.Form())
    modules = {name: routine.own for text in texts for name, routine in text.routines if name.startswith("product")}
    assert {"product.3", "product.4"} <= modules.keys()
    around = emit_bundle.module_text(processor, frozenset([3, 4]), False, True).routines
    for module in [*modules.values(), *(routine.own for _, routine in around)]:
        blocks = re.split(r"^(?:\.LBB|# %bb|// %bb)", assembly(module, processor), flags=re.MULTILINE)
        sums = [block for block in blocks if re.search("vfmadd|fmla", block)]
        assert sums
        assert not [block for block in sums if re.search(r"\b(16|32|64)-byte (Folded )?Spill", block)]


def test_every_pointwise_op_has_native_code():
    assert {name for name, op in OPS.items() if op.fold} <= FUNCTIONS.keys()


@pytest.mark.parametrize("name", ["exp", "log", "sqrt", "sigmoid", "tanh", "softplus", "elu"])
def test_functions_over_the_whole_range_of_float32(name):
    magnitudes = torch.cat([torch.logspace(-44, 38, 500), torch.linspace(0, 110, 499), torch.tensor([torch.inf])])
    x = torch.cat([magnitudes, -magnitudes])[None]
    model = rnnc.compile(f"cell c {{ state h: 2000 \n h' = {name}(x + h) \n output h' }} model M {{ input 2000 c }}")
    want = (getattr(torch, name, None) or getattr(torch.nn.functional, name))(x.double()).float()
    torch.testing.assert_close(model.step(x)[0], want, rtol=3e-6, atol=1e-37, equal_nan=True)
