"""The generated kernels in each of their forms, against float64."""

import re

import pytest
import torch
from support import assert_matches_float64, assert_near, is_interpreted, run_python

import rnnc
from rnnc.runtime.recurrence import compiled

pytestmark = pytest.mark.gpu
triton = pytest.importorskip("triton")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
KB = 1024


@pytest.mark.parametrize(
    "body, batch, shared_kb, expected",
    [
        ("basic_lstm(60)", 3, 40, "exchange once"),
        ("basic_lstm(64)", 70, 60, "transposed"),  # more tiles of rows than programs
        ("gru(100)", 2, 64, "split over"),
        ("lstm(70, num_proj = 20, use_peepholes = true)", 5, 40, "exchange twice"),
        ("gru(130, reset_after = true)", 2, 120, "streamed"),
        (
            "slstm(100, heads = 2)",
            3,
            56,
            "2 loops of 50 units\n        a program owns 4 rows by 32 of 50 units; 2 programs exchange",
        ),
        ("bidirectional { basic_lstm(50) }", 3, 48, "exchange once"),
        ("bidirectional { forward { gru(90) } backward { basic_rnn(9) } }", 3, 120, "loop 1: "),
    ],
)
def test_programs_that_wait_for_each_other(
    body, batch, shared_kb, expected, triton_backend, tight_device, persistent, no_bundles
):
    tight_device(shared_kb * KB)
    model = triton_backend.compile(f"input 3 {body}")
    model.precision = "auto"
    explanation = assert_matches_float64(model, batch, 4, 1e-5 if is_interpreted() else 2e-3)
    assert expected in explanation and "step by step" not in explanation
    assert persistent is None or len(persistent) == 3  # the lengths, forward and backward


@pytest.mark.parametrize("width", [1, 37, 650, 2048])
@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.bfloat16, 2e-2), (torch.float16, 3e-3)])
def test_any_width(width, dtype, tolerance, triton_backend):
    cell = "basic_lstm" if width < 2048 or torch.cuda.is_available() else "basic_rnn"
    assert_matches_float64(triton_backend.compile(f"input 2 {cell}({width})").to(dtype), 3, 2, tolerance)


def test_batch_sizes_share_a_loaded_kernel(triton_backend, no_bundles, monkeypatch):
    from rnnc.backends.triton import run

    define, defined = run.define, []
    monkeypatch.setattr(run, "define", lambda kernel: defined.append(kernel.name) or define(kernel))
    model = triton_backend.compile("input 3 basic_rnn(8)")
    for batch in (2, 3, 1):
        assert_matches_float64(model, batch, 2, 1e-5)
    assert defined == ["basic_rnn_forward", "basic_rnn_backward"]


def test_a_refused_cooperative_launch_runs_step_by_step(triton_backend, tight_device, monkeypatch):
    from rnnc.backends.triton import run

    launch, attempts = run._Planned._launch, []

    def refuse(*arguments):
        attempts.append(together := arguments[-1])
        if together:
            raise RuntimeError("Triton Error [CUDA]: too many blocks in cooperative launch")
        launch(*arguments)

    tight_device(64 * KB)
    monkeypatch.setattr(run, "can_wait", lambda programs, device: True)
    monkeypatch.setattr(run._Planned, "_launch", refuse)
    assert_matches_float64(triton_backend.compile("input 3 gru(100)"), 2, 3, 1e-5)
    assert attempts == 2 * [True, *[False] * 9]  # forward and backward: 3 steps of 2 exchanges


def test_a_kernel_that_triton_fails_to_compile_is_left_to_pytorch(triton_backend, tight_device, monkeypatch):
    tries = []

    def fail(planned, *arguments):
        tries.append(planned.kernel.name)
        raise RuntimeError("PassManager::run failed")

    monkeypatch.setattr("rnnc.backends.triton.run._Planned._launch", fail)
    monkeypatch.setattr("rnnc.backends.triton.run._failed", set())
    model = triton_backend.compile("input 3 bidirectional { gru(9) }")
    with pytest.warns(UserWarning, match="failed to compile"):
        for batch in (2, 1):
            assert assert_matches_float64(model, batch, 3, 1e-5).count("failed to compile") == 2
    assert tries == ["gru_forward", "gru_backward"]


def test_too_little_shared_memory_leads_to_another_plan(triton_backend, tight_device, monkeypatch):
    from rnnc.backends.triton import run

    launch, exchanges = run._Planned._launch, []

    def refuse(planned, *arguments):
        exchanges.append(planned.kernel.exchanges)
        if planned.device.shared_bytes > 64 * KB:
            raise triton.OutOfResources(2, 1, "shared memory")
        launch(planned, *arguments)

    tight_device(80 * KB)
    monkeypatch.setattr(run._Planned, "_launch", refuse)
    assert_matches_float64(triton_backend.compile("input 3 basic_lstm(64)"), 2, 2, 1e-5)
    assert exchanges[:2] == [0, 1]


@needs_cuda
@pytest.mark.parametrize(
    "batch, width", [(16, 64), (1, 256), (64, 256), (256, 512), (20, 650), (64, 1024), (700, 2048)]
)
@pytest.mark.parametrize("cell", ["basic_lstm(W)", "gru(W)", "bidirectional { lstm(W, num_proj = 48) }"])
@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 3e-3), (torch.bfloat16, 2e-2), (torch.float16, 3e-3)])
@pytest.mark.parametrize("name", ["auto", "triton"])
def test_real_sizes(name, batch, width, cell, dtype, tolerance, triton_backend):
    model = triton_backend.compile(f"input 24 {cell.replace('W', str(width))}").to(dtype)
    model.backend, model.precision = name, "auto"
    expected = "gluon" if name == "auto" and torch.cuda.get_device_capability() == (9, 0) else "triton"
    assert f"{expected}, because" in assert_matches_float64(model, batch, 6, tolerance, masked=batch % 16 > 0)


@needs_cuda
@pytest.mark.parametrize("name", ["triton", "gluon"])
def test_results_repeat_bit_for_bit_on_two_streams(name, triton_backend):
    model, x = triton_backend.compile("input 32 gru(512)").half(), triton_backend.randn(32, 100, 32).half()
    model.backend = name

    def run():
        y = model(x)[0]
        return [y, *torch.autograd.grad(y, list(model.parameters()), torch.ones_like(y))]

    first, differences = run(), []
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 500:
        with torch.cuda.stream(stream):
            differences += [(a != b).any() for a, b in zip(run(), first, strict=True)]
    torch.cuda.synchronize()
    assert not torch.stack(differences).any()


@needs_cuda
@pytest.mark.parametrize("name", ["triton", "gluon"])
def test_cuda_graph_replays_with_changed_inputs(name, triton_backend):
    from rnnc.bench.timing import graphed

    model = triton_backend.compile("input ids embedding(9, 8) bidirectional { basic_lstm(256) } last")
    model.backend, model.precision = name, "auto"
    ids, lengths = torch.randint(9, (8, 20), device="cuda"), torch.randint(21, (8,), device="cuda")
    results = []

    def run():
        y = model(ids, lengths)[0]
        results[:] = y.detach(), *torch.autograd.grad(y, list(model.parameters()), torch.ones_like(y))

    replay, captured = graphed(run), list(results)  # a capture fails on any host sync
    for _ in range(3):
        ids.random_(9), lengths.random_(21), replay(), run()
        assert_near(captured, results, 1e-6)


@needs_cuda
def test_lengths_on_the_host_are_read_at_once_without_waiting_for_the_gpu(triton_backend):
    model, x = triton_backend.compile("input 8 gru(32)"), triton_backend.randn(3, 5, 8)
    lengths = torch.tensor([5, 0, 2]).pin_memory()
    want = model(x, lengths.cuda())
    torch.cuda._sleep(10**8)  # so that a late read would see the change below
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = model(x, lengths)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    lengths.fill_(1)
    assert_near(got, want, 0)


def test_tuning_is_remembered(triton_backend, tight_device, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(
        "rnnc.bench.tune.microseconds", lambda calls, *_: [(call(), -n)[1] for n, call in enumerate(calls)]
    )
    (tmp_path / "m.rnn").write_text("model M { input 3 basic_rnn(20) }")
    model, x = rnnc.load("m.rnn", backend="triton").to(triton_backend.device).freeze(), triton_backend.randn(2, 2, 3)
    before, want = model.explain(x), model(x)
    winner = re.search(
        r"tuned basic_rnn_forward: .*; (a program.*)",
        cli("compile", "m.rnn", "--tune", "--no-gluon", "--batch=2", "--steps=1"),
    )
    compiled.cache_clear()
    assert winner[1] in model.explain(x) and winner[1] not in before
    assert_near(model(x), want, 2e-3)


@needs_cuda
@pytest.mark.parametrize("length", [-1, 4])
def test_the_gpu_refuses_a_length_out_of_range(length):
    """In a process of its own, since CUDA cannot go on after that."""
    model, x = "rnnc.compile('model M { input 2 basic_rnn(2) }').cuda()", "torch.ones(2, 3, 2).cuda()"
    with pytest.raises(AssertionError, match="each sequence_length is out of range"):
        run_python("-c", f"import rnnc, torch; {model}({x}, torch.tensor([3, {length}]).cuda())[0].cpu()")
