"""What several test files need."""

import copy
import os
import socket
import subprocess
import sys
from pathlib import Path

import torch

import rnnc

ROOT = Path(__file__).parent.parent


def is_interpreted():
    return "TRITON_INTERPRET" in os.environ


def leaves(tree):
    return [leaf for item in tree for leaf in leaves(item)] if isinstance(tree, tuple | list) else [tree]


def relative_error(got, want):
    got, want = got.detach().cpu().double(), want.detach().cpu().double()
    assert got.shape == want.shape
    return float((got - want).norm() / want.norm().clamp_min(1e-3))


def assert_near(got, want, tolerance):
    """Leaf by leaf, relative to each one's norm. NaN fails."""
    errors = [relative_error(a, b) for a, b in zip(leaves(got), leaves(want), strict=True)]
    assert all(error <= tolerance for error in errors), errors


def exact_copy(model):
    exact = copy.deepcopy(model).to("cpu", torch.float64)
    exact.backend = "torch"
    return exact


def to_exact(tree):
    def convert(tensor):
        tensor = tensor.detach().cpu()
        return tensor.double().requires_grad_() if tensor.is_floating_point() else tensor

    return rnnc.map_state(convert, tree)


def random_state(model, batch, device=None):
    """Positive, since some cells divide by a state."""
    return rnnc.map_state(lambda zeros: torch.rand_like(zeros, device=device).requires_grad_(), model.zero_state(batch))


def gradients(results, sources, **keywords):
    """Of a fixed random mix of the results, which is the same on every device and in every dtype."""
    generator = torch.Generator().manual_seed(1)
    loss = sum((y * torch.randn(y.shape, generator=generator).bfloat16().to(y)).sum() for y in leaves(results))
    sources = [source for source in leaves(sources) if source is not None and source.requires_grad]
    return torch.autograd.grad(loss, sources, allow_unused=True, materialize_grads=True, **keywords)


def assert_matches_float64(model, batch, length, tolerance, masked=True):
    """Values and gradients on random data. Returns the explanation of that call."""
    like = next(model.parameters())
    x = torch.randn(batch, length, model._flow.input_width).to(like).requires_grad_()
    lengths = torch.randint(length + 1, (batch,)).index_fill(0, torch.tensor(0), length) if masked else None
    state, exact = random_state(model, batch), exact_copy(model)
    exact_x, exact_state = to_exact(x), to_exact(state)
    got, want = model(x, lengths, state), exact(exact_x, lengths, exact_state)
    assert_near(got, want, tolerance)
    assert_near(
        gradients(got, [x, state, *model.parameters()]),
        gradients(want, [exact_x, exact_state, *exact.parameters()]),
        3 * tolerance,
    )
    return model.explain(x, lengths)


def run_python(*arguments, env=(), **keywords):
    """In a fresh process, where Triton compiles unless `env` asks for the interpreter."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | dict(env)
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8", timeout=500, **keywords)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def torchrun(*arguments):
    """Two processes that talk over loopback only."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    loopback = "lo" if sys.platform == "linux" else "lo0"
    return run_python("-m", "torch.distributed.run", *options, *arguments, env={"GLOO_SOCKET_IFNAME": loopback})
