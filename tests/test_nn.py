"""rnnc.nn against torch.nn."""

import copy
import itertools
import pickle

import pytest
import torch
from support import assert_near, gradients
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import rnnc

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
KINDS = [("LSTM", {}), ("LSTM", {"proj_size": 3}), ("GRU", {}), ("RNN", {}), ("RNN", {"nonlinearity": "relu"})]
# float64 runs on the PyTorch backend, which compiles nothing, so it takes the whole product of the options.
OPTIONS = [*itertools.product([torch.float64], [1, 2], *[[False, True]] * 3), (torch.float32, 2, True, True, False)]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.gpu
@pytest.mark.parametrize("dtype, layers, bias, batch_first, both", OPTIONS)
@pytest.mark.parametrize("kind, extra", KINDS)
def test_every_option_and_kind_of_input(kind, extra, dtype, layers, bias, batch_first, both, monkeypatch):
    """The peer is in float64, since cuDNN's own error in float32 is as large as the tolerance."""
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")
    modules = []
    for library in (rnnc.nn, nn):
        torch.manual_seed(0)
        options = {"bias": bias, "batch_first": batch_first, "bidirectional": both, "device": DEVICE, "dtype": dtype}
        modules.append(getattr(library, kind)(5, 5, layers, **options, **extra))
    torch.testing.assert_close(*(module.state_dict() for module in modules), rtol=0, atol=0)
    x = torch.randn(3, 3, 5, device=DEVICE, dtype=dtype, requires_grad=True)
    makers = [
        lambda x: x,
        lambda x: x[0],
        lambda x: pack_padded_sequence(x, [3, 2, 2], batch_first),
        lambda x: pack_padded_sequence(x, [1, 3, 2], batch_first, enforce_sorted=False),
    ]
    modules[1].double()
    for make in makers:
        final = modules[1](make(x.double()))[1]
        state = rnnc.map_state(lambda leaf: torch.randn_like(leaf, dtype=dtype).requires_grad_(), final)
        for hx in (None, state):
            results = []
            for module, cast in zip(modules, (lambda same: same, torch.Tensor.double), strict=True):
                y, final = module(make(cast(x)), None if hx is None else rnnc.map_state(cast, hx))
                assert isinstance(y, PackedSequence) == isinstance(make(x), PackedSequence)
                values = [nn.utils.rnn.pad_packed_sequence(y)[0] if isinstance(y, PackedSequence) else y, final]
                results.append([values, gradients(values, [x, hx, *module.parameters()])])
            assert_near(*results, 2e-5)
        with torch.no_grad():
            assert_near(modules[0](make(x), state)[1], results[1][0][1], 2e-5)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_streaming_one_step_at_a_time(kind, grad):
    peer, x, state, outputs = getattr(nn, kind)(37, 21), torch.randn(4, 2, 37), None, []
    ours = rnnc.nn.convert(copy.deepcopy(peer))
    for step in x.split(1):
        with torch.set_grad_enabled(grad):
            y, state = ours(step, state)
        rnnc.map_state(torch.Tensor.detach_, state)
        outputs.append(y)
    assert_near([torch.cat(outputs), state], peer(x), 1e-5)


def test_dropout_acts_between_layers_in_training_only():
    peer, x = nn.GRU(3, 4, 2, dropout=1.0), torch.randn(5, 2, 3)
    ours = rnnc.nn.convert(copy.deepcopy(peer))
    assert_near(ours(x), peer(x), 1e-5)
    assert_near(ours.eval()(x), peer.eval()(x), 1e-5)


def test_convert_keeps_parameters_and_leaves_subclasses_alone():
    class Custom(nn.GRU):
        pass

    model = nn.ModuleDict({"rnn": nn.LSTM(3, 4), "custom": Custom(3, 4)})
    before, x = list(model.parameters()), torch.randn(5, 2, 3)
    want = model.rnn(x)
    assert rnnc.nn.convert(model) is model and type(model.rnn) is rnnc.nn.LSTM and type(model.custom) is Custom
    assert all(a is b for a, b in zip(model.parameters(), before, strict=True))
    assert_near([model.rnn(x), pickle.loads(pickle.dumps(model.rnn))(x)], [want, want], 1e-5)


def test_a_wrong_state_is_an_error():
    with pytest.raises(rnnc.InputError, match=r"\[\[1, 2, 4\], \[1, 2, 4\]\], but it has \[\[1, 3, 4\]"):
        rnnc.nn.LSTM(3, 4)(torch.zeros(5, 2, 3), (torch.zeros(1, 3, 4),) * 2)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no tracer")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:Converting a tensor")
def test_a_traced_graph_runs_at_any_length():
    peer, x, longer = nn.LSTM(3, 4), torch.randn(5, 2, 3), torch.randn(7, 3, 3)
    assert_near(torch.jit.trace(rnnc.nn.convert(copy.deepcopy(peer)), x)(longer), peer(longer), 1e-6)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_an_exported_graph_holds_only_pytorch_ops():
    peer, x = nn.LSTM(3, 4), torch.randn(5, 2, 3)
    exported = torch.export.export(rnnc.nn.convert(copy.deepcopy(peer)), (x,))
    assert_near(exported.module()(x), peer(x), 1e-6)
    assert "rnnc" not in str(exported.graph)
