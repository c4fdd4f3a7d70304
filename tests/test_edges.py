"""Sizes and values at the edges."""

import os
import subprocess
import sys

import pytest
import torch
from support import ROOT, assert_near, exact_copy, gradients, run_python

import rnnc

needs_memory = pytest.mark.skipif(not os.environ.get("RNNC_HUGE"), reason="needs 20 GB: set RNNC_HUGE=1")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_cuda])]


@pytest.mark.parametrize("device", DEVICES)
def test_100000_steps_with_backward(device):
    ours, x = rnnc.nn.GRU(2, 3, device=device), torch.randn(100_000, 1, 2, device=device, requires_grad=True)
    y = ours(x)[0]
    # A GRU at its initial weights forgets within a few hundred steps, so the end depends only on the end.
    peer, tail = torch.nn.GRU(2, 3).double(), x[-500:].detach().cpu().double().requires_grad_()
    peer.load_state_dict(ours.state_dict())
    want = peer(tail)[0]
    tolerance = 1e-5 if device == "cpu" else 3e-3
    assert_near([y[-9:], gradients(y[-9:], [x])[0][-500:]], [want[-9:], gradients(want[-9:], [tail])], tolerance)


@needs_memory
@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_offsets_past_two_to_the_31(device):
    model = rnnc.compile("model M { input 1  indrnn(4096) }", precision="ieee").to(device)
    x = torch.randn(33, 16_000, 1, device=device)
    y = model(x)[0]
    assert y.numel() > 2**31
    assert_near(y[-1], model(x[-1:])[0][0], 1e-6)


def test_infinity_in_real_data_does_what_it_does_in_pytorch(backend):
    peer = torch.nn.LSTM(2, 5).double()
    x = torch.randn(4, 3, 2)
    x[1, 1, 0], x[2, 2] = torch.inf, torch.inf
    model = backend.compile(
        (ROOT / "rnnc/interop/torch_cells.rnn").read_text()
        + "model M { input 2 time_major rnn: torch_lstm(5, true, 0) }"
    )
    model.rnn.load_state_dict({name.removesuffix("_l0"): value for name, value in peer.state_dict().items()})
    got = model(x.to(backend.device))[0].cpu().double()
    torch.testing.assert_close(got, peer(x.double())[0], equal_nan=True, rtol=1e-5, atol=1e-6)
    assert got[:, :2].isfinite().all() and got[:, 2].isnan().any()


def test_saturated_gates(backend):
    model, x = backend.compile("input 3  basic_lstm(4)  gru(4)"), backend.randn(2, 3, 3) * 1e4
    exact = exact_copy(model)
    got, want = model(x), exact(x.cpu().double())
    assert_near(
        [got, gradients(got, list(model.parameters()))[2:]], [want, gradients(want, list(exact.parameters()))[2:]], 1e-4
    )
    assert all(gradient.isfinite().all() for gradient in gradients(model(x), list(model.parameters())))


def test_a_default_device_or_dtype_does_not_leak_in():
    model, x = rnnc.compile("model M { input 3  gru(4) }"), torch.randn(2, 3, 3)
    want = model(x, [3, 1]), model(x)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"), torch.no_grad():
            got = model(x, [3, 1]), model.freeze()(x)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_near(got, want, 1e-6)


BUILD = ["-m", "rnnc", "compile", ROOT / "specs" / "lstm.rnn", "--set=width=8", "--target=cuda:90", "--emit=ptx"]


@pytest.mark.gpu
def test_the_kernel_cache_survives_company_damage_and_being_unwritable(tmp_path):
    env = {"TRITON_CACHE_DIR": str(tmp_path / "cache")}
    racing = [
        subprocess.Popen([sys.executable, *BUILD], env=os.environ | env, stdout=subprocess.PIPE, text=True)
        for _ in "ab"
    ]
    first, second = (process.communicate()[0] for process in racing)
    assert ".entry" in first and first == second

    for pattern in ("*.cubin", "*.ptx", "*.json"):
        for path in (tmp_path / "cache").rglob(pattern):
            path.write_bytes(path.read_bytes()[:100])
        assert run_python(*BUILD, env=env) == first

    (tmp_path / "file").touch()
    assert run_python(*BUILD, env={"TRITON_CACHE_DIR": str(tmp_path / "file" / "cache")}) == first
