"""Frozen models."""

import copy
import pickle

import pytest
import torch
from support import assert_near, exact_copy, gradients, to_exact

import rnnc

BODIES = [
    "input 3  basic_lstm(16)",
    "input 3 time_major  gru(5)  stack { lstm(7, num_proj = 2, use_peepholes = true) }  dense(2, relu)",
    "input ids  embedding(5, 3)  residual { layer_norm_gru(3) }  dropout(0.5)  last  softmax",
    "input 3  slstm(32, heads = 2)",
    "input 3  bidirectional { min_gru(4) }",
]


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("body", BODIES)
@torch.no_grad()
def test_serving_gives_the_same_results(body, frozen, backend):
    model = backend.compile(body).eval()
    exact = exact_copy(model)
    model = model.freeze() if frozen else model
    x = torch.randint(5, (2, 2), device=backend.device) if "ids" in body else backend.randn(2, 2, 3)
    state = None
    for lengths in (None, None, [2, 1], [1, 2]):
        got, want = model(x, lengths, state), exact(to_exact(x), lengths, to_exact(state))
        assert_near(got, want, 1e-5)
        assert repr(rnnc.map_state(torch.numel, got)) == repr(rnnc.map_state(torch.numel, want))
        state = got[1]
    for x_t in () if "bidirectional" in body else (x[0].contiguous(), x[:, 0]):
        assert_near(model.step(x_t, state), exact.step(to_exact(x_t), to_exact(state)), 1e-5)


def test_a_frozen_model_packs_once(backend, monkeypatch):
    if backend.name == "torch":
        pytest.skip("it packs nothing")
    from rnnc.backends.cpu.run import NativeLoop

    model, x = backend.compile("input 3  repeat(2) { gru(3) }").freeze(), backend.randn(2, 3, 3)
    first = model(x), model(x, [3, 1])
    monkeypatch.setattr(*((NativeLoop, "pack", None) if backend.name == "cpu" else ("torch.cat", None)))
    assert_near([model(x), model(x, [3, 1])], first, 0)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.rnn.bias.add_(1),
        lambda model: setattr(model.rnn, "bias", torch.nn.Parameter(torch.ones(2))),
        lambda model: setattr(model, "rnn", copy.deepcopy(model.rnn)),
        lambda model: model.load_state_dict(model.state_dict()),
        lambda model: model.double(),
        lambda model: torch.func.functional_call(model, {"rnn.bias": torch.ones(2)}, torch.ones(1, 1, 3)),
    ],
)
def test_changing_a_frozen_model_is_an_error(change):
    model = rnnc.compile("model M { input 3  rnn: basic_rnn(2) }").freeze().to("cpu")
    with pytest.raises(rnnc.InputError, match="frozen"):
        change(model)
        model(torch.ones(1, 1, 3))


def test_mixed_dtypes_need_autocast_even_once_frozen():
    model, x = rnnc.compile("model M { input 3  rnn: basic_lstm(16) }"), torch.randn(2, 3, 3)
    want = model(x)
    model.rnn.bias.data = model.rnn.bias.data.bfloat16()
    with torch.autocast("cpu"):
        assert_near(model.freeze()(x), want, 2e-2)
    with pytest.raises(rnnc.InputError, match="bfloat16"):
        model(x)


def test_a_frozen_model_copies_saves_compiles_and_passes_gradients(tmp_path):
    model, x = rnnc.compile("model M { input 3  gru(4) }"), torch.randn(2, 3, 3, requires_grad=True)
    want = model(x)
    model.freeze().save(tmp_path / "m.rnnc")
    model(x.detach())
    others = copy.deepcopy(model), pickle.loads(pickle.dumps(model)), rnnc.load(tmp_path / "m.rnnc")
    for other in (model, *others, torch.compile(model, fullgraph=True, backend="aot_eager")):
        assert_near([other(x), gradients(other(x), [x])], [want, gradients(want, [x], retain_graph=True)], 1e-6)
