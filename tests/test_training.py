"""Gradients, and the ways in which they could go wrong silently inside PyTorch."""

import copy

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from support import assert_near, exact_copy, gradients, leaves, random_state, to_exact
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parametrize, prune
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

import rnnc
from rnnc.bench.compare import outputs_of, training_call
from rnnc.bench.timing import peak_bytes

SPEC = "input 3  rnn: lstm(5, use_peepholes = true)"
LENGTHS = [3, 1]


@pytest.fixture
def model(backend):
    return backend.compile(SPEC)


@pytest.fixture
def x(backend):
    return backend.randn(2, 3, 3, requires_grad=True)


def by_hand(model, x, lengths=LENGTHS):
    """SPEC as a plain float64 loop, which autograd differentiates in any way."""
    rnn = model.rnn
    kernel, bias, wi, wf, wo = (
        w.cpu().double() for w in (rnn.kernel, rnn.bias, rnn.w_i_diag, rnn.w_f_diag, rnn.w_o_diag)
    )
    x, outputs = x.cpu().double(), []
    c = h = x.new_zeros(len(x), 5)
    for t in range(x.shape[1]):
        i, j, f, o = (torch.cat([x[:, t], h], 1) @ kernel + bias).chunk(4, 1)
        c = (f + 1 + wf * c).sigmoid() * c + (i + wi * c).sigmoid() * j.tanh()
        h = (o + wo * c).sigmoid() * c.tanh()
        outputs.append(h * (t < torch.tensor(lengths))[:, None])
    return torch.stack(outputs, 1)


def assert_gradients_match(y, model, x, tolerance=1e-5):
    sources = [x, *model.parameters()]
    assert_near(gradients(y, sources), gradients(by_hand(model, x), sources), tolerance)


def test_finite_differences_through_everything():
    model = rnnc.compile("model M { input 2  bidirectional { lstm(3, num_proj = 2) gru(2) } }").double()
    x, mask, reset = torch.randn(2, 4, 2).double().requires_grad_(), torch.rand(2, 4) < 0.7, torch.rand(2, 4) < 0.3
    names, state = [name for name, _ in model.named_parameters()], leaves(random_state(model, 2))

    def call(x, *rest):
        arguments = {"initial_state": model._flow.state.nest(iter(rest[len(names) :])), "mask": mask, "reset": reset}
        weights = dict(zip(names, rest, strict=False))
        return tuple(
            leaves([functional_call(model, weights, x, arguments | {"all_states": every}) for every in (0, 1)])
        )

    assert torch.autograd.gradcheck(call, (x, *model.parameters(), *state), fast_mode=True)


@pytest.mark.parametrize("first", ["", "dense(3, tanh)", "residual { gru(3) }", "layer_norm_lstm(3)", "factored"])
def test_nan_in_padding_reaches_no_gradient(first, backend):
    cells = """
        cell c { state h: 3 \n param a: [3] \n h' = tanh(linear(log(x * x), h, num_units = 3) + a / x) \n output h' }
        cell factored { state h: 3 \n h' = linear(linear(x, bias = false, num_units = 2, name = low), h, num_units = 3)
                        output h' }
    """
    model, clean = backend.compile(f"{cells} model M {{ input 3 {first} c dense(2) }}"), backend.randn(2, 3, 3)
    dirty = clean.clone()
    dirty[1, 1:] = torch.nan
    got, want = (gradients(model(x.requires_grad_(), LENGTHS), [x, *model.parameters()]) for x in (dirty, clean))
    assert_near(got, want, 0)
    assert not got[0][1, 1:].any()
    assert_near(gradients(model(dirty, LENGTHS), [dirty, *model.parameters()], create_graph=True), want, 1e-4)


def test_second_derivatives_ignore_a_cell_that_is_singular_at_padding():
    cell = "cell c { state h: 3 \n param a: [3] \n z = linear(x, h, num_units = 3, bias = false)\n"
    model = rnnc.compile(
        cell + " h' = (z + a * x) / sqrt(x * x + z * z) \n output h' } model M { input 3  c }"
    ).double()
    x, weights = torch.randn(2, 3, 3, dtype=torch.float64), list(model.parameters())

    def penalty_gradient(loss):
        first = torch.autograd.grad(loss, weights, create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), weights)

    row_by_row = sum(model(x[row : row + 1, :length])[0].sum() for row, length in enumerate(LENGTHS))
    assert_near(penalty_gradient(model(x, LENGTHS)[0].sum()), penalty_gradient(row_by_row), 1e-10)


def test_gradient_from_the_final_state_alone(model, x):
    exact = exact_copy(model)
    want = gradients(exact(to_exact(x), LENGTHS, all_states=True)[1].c[:, -1], list(exact.parameters()))
    assert_near(gradients(model(x, LENGTHS)[1].c, list(model.parameters())), want, 1e-5)


def test_frozen_parameters_and_eval_mode(model, x):
    model.eval().rnn.kernel.requires_grad_(False)
    assert_gradients_match(model(x, LENGTHS)[0], model, x)


def test_backward_twice_repeats_bit_for_bit(model, x):
    y, sources = model(x, LENGTHS)[0], [x, *model.parameters()]
    assert_near(gradients(y, sources, retain_graph=True), gradients(y, sources), 0)


def test_outputs_can_be_changed_in_place(backend, x):
    model = backend.compile(
        "cell c { state h: 3 \n h' = linear(x, h, num_units = 3) \n output h } model M { input 3 c }"
    )
    want = gradients([leaf.relu() for leaf in leaves(model(x, all_states=True))], list(model.parameters()))
    assert_near(
        gradients([leaf.relu_() for leaf in leaves(model(x, all_states=True))], list(model.parameters())), want, 0
    )


def test_changing_a_weight_before_backward_is_an_error(model, x):
    y = model(x)[0]
    with torch.no_grad():
        model.rnn.kernel.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_nothing_is_saved_without_gradients(model, x):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None), torch.no_grad():
        assert model(x)[0].grad_fn is None
        inference = peak_bytes(lambda: model(x), x.device)
    assert not saved
    assert inference < peak_bytes(lambda: model(x), x.device)


def test_training_takes_no_more_memory_than_nn_lstm(backend):
    model, x = backend.compile("input 32  basic_lstm(32)"), backend.randn(8, 32, 32)
    peer = nn.LSTM(32, 32, batch_first=True).to(backend.device)
    ours, theirs = (peak_bytes(training_call(outputs_of(m), m, x), x.device) for m in (model, peer))
    assert ours <= theirs


def test_saturated_gates_keep_their_gradient_in_bfloat16(backend):
    spec = "cell c { state h: 4 \n h' = sigmoid(linear(x, h, num_units = 4) + 6.5) \n output h' } model M { input 4 c }"
    model, x = backend.compile(spec).to(backend.needs(torch.bfloat16)), backend.randn(2, 2, 4).mul(0.1).bfloat16()
    exact = exact_copy(model)
    want = gradients(exact(x.cpu().double())[0], list(exact.parameters()))
    assert_near(gradients(model(x)[0], list(model.parameters())), want, 0.25)


def test_autocast(model, x, backend):
    with torch.autocast(x.device.type, backend.needs(torch.bfloat16)):
        y, state = model(x, LENGTHS)
        assert model(x, initial_state=state)[0].dtype is y.dtype is torch.bfloat16
    assert_gradients_match(y, model, x, 5e-2)


def test_gradient_penalty(model, x):
    def penalty(y):
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return slope.square().sum() + y.sum()

    sources = [x, *model.parameters()]
    assert_near(gradients(penalty(model(x, LENGTHS)[0]), sources), gradients(penalty(by_hand(model, x)), sources), 1e-5)


def test_double_backward_counts_a_shared_input_once(backend, x):
    model = backend.compile("input 3  bidirectional { gru(2) }")
    assert_near(gradients(model(x), [x], create_graph=True), gradients(model(x), [x]), 1e-5)


def test_function_transforms(model, x):
    x, tangent = x.detach(), torch.randn_like(x)
    ours, theirs = (lambda x: model(x, LENGTHS)[0]), (lambda x: by_hand(model, x))

    def dual(function):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, tangent))).tangent

    for transform in (
        lambda function: torch.func.grad(lambda x: function(x).square().sum())(x),
        lambda function: torch.func.jvp(function, (x,), (tangent,)),
        lambda function: torch.func.vmap(function)(torch.stack([x, tangent])),
        lambda function: torch.func.hessian(lambda x: function(x).sum())(x),
        lambda function: torch.autograd.functional.jacobian(function, x, vectorize=True),
        dual,
    ):
        assert_near(transform(ours), transform(theirs), 1e-5)


def test_per_sample_gradients(backend):
    model = backend.compile("input ids  embedding(5, 3)  gru(2)  last")
    ids, lengths = torch.randint(5, (3, 4), device=backend.device), torch.tensor([4, 2, 1])
    weights = dict(model.named_parameters())

    def loss(weights, ids, length):
        return functional_call(model, weights, (ids[None], length[None]))[0].sum()

    got = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(weights, ids, lengths)
    want = torch.autograd.grad(loss(weights, ids[1], lengths[1]), list(weights.values()))
    assert_near([value[1] for value in got.values()], want, 1e-5)


def test_functional_call(model, x):
    other = copy.deepcopy(model)
    nn.init.normal_(other.rnn.kernel)
    assert_gradients_match(functional_call(model, dict(other.named_parameters()), (x, LENGTHS))[0], other, x)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda rnn: weight_norm(rnn, "kernel", dim=1),
        lambda rnn: parametrize.register_parametrization(rnn, "kernel", nn.Dropout(0.5)),  # DropConnect
        lambda rnn: prune.l1_unstructured(rnn, "kernel", 0.5),
    ],
    ids=["weight_norm", "drop_connect", "prune"],
)
def test_reparametrized_weights(wrap, model, x):
    wrap(model.rnn)
    for parameter in model.parameters():
        parameter.data.mul_(1.5)
    with parametrize.cached():
        y, sources = model(x, LENGTHS)[0], [x, *model.parameters()]
        want = by_hand(model, x)
    assert_near([y, gradients(y, sources, retain_graph=True)], [want, gradients(want, sources)], 1e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant, model, x):
    checkpoint(lambda x: model(x, LENGTHS)[0], x, use_reentrant=reentrant).sum().backward()
    sources = [x, *model.parameters()]
    assert_near([source.grad for source in sources], torch.autograd.grad(by_hand(model, x).sum(), sources), 1e-5)


def test_torch_compile_takes_the_whole_graph(backend):
    torch.compiler.reset()
    model = backend.compile("input ids  embedding(9, 3)  bidirectional { basic_lstm(4) }  gru(2)  last  dense(2, relu)")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for batch, length in [(2, 3), (3, 2)]:  # the second shape makes both sizes dynamic
        ids = torch.randint(9, (batch, length), device=backend.device)
        arguments = {"sequence_length": torch.randint(length + 1, (batch,)), "reset": torch.rand(batch, length) < 0.3}
        arguments["initial_state"] = None, backend.randn(2, requires_grad=True)
        sources = [arguments["initial_state"], *model.parameters()]
        got, want = compiled(ids, **arguments), model(ids, **arguments)
        assert isinstance(got[1][0][0], rnnc.LSTMStateTuple)
        assert_near([got, gradients(got, sources)], [want, gradients(want, sources)], 1e-6)
    with torch.no_grad():
        assert_near(compiled(ids, **arguments), want, 1e-6)


def test_inductor():
    torch.compiler.reset()
    model, x = rnnc.compile(f"model M {{ {SPEC} }}"), torch.randn(2, 3, 3, requires_grad=True)
    assert_gradients_match(torch.compile(model, fullgraph=True)(x, LENGTHS)[0], model, x)


def test_tracers_see_real_ops():
    from torch.fx.experimental.proxy_tensor import make_fx

    model, x = rnnc.compile(f"model M {{ {SPEC} }}").requires_grad_(False), torch.randn(2, 3, 3)
    exported = torch.export.export(model, (x,)).module()
    for traced in (make_fx(model, tracing_mode="fake", _allow_non_fake_inputs=True)(x), make_fx(model)(x), exported):
        assert_near(traced(2 * x), model(2 * x), 1e-6)
    assert model.to("meta")(x.to("meta"), LENGTHS)[0].shape == (2, 3, 5)
