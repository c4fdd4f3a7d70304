"""Tensors whose memory is not what their values say. Kernels read memory, so none may be handed one."""

import pytest
import torch
from support import assert_near, exact_copy, to_exact
from torch.utils._pytree import tree_map_only

import rnnc


class Wrapper(torch.Tensor):
    """Has no memory of its own, like a quantized or a distributed tensor."""

    def __new__(cls, inner):
        wrapper = cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype, device=inner.device)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments, keywords=None):
        arguments, keywords = tree_map_only(cls, lambda wrapper: wrapper.inner, (arguments, keywords or {}))
        return function(*arguments, **keywords)


ODD = {
    "lazily negated": torch._neg_view,
    "lazy zeros": lambda like: torch._efficientzerotensor(like.shape, device=like.device),
    "wrapper": Wrapper,
}


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("odd", ODD.values(), ids=ODD)
@torch.no_grad()
def test_as_input_and_state(odd, frozen, backend):
    model, x, state = backend.compile("input 3  gru(4)"), backend.randn(2, 3, 3), backend.randn(2, 4)
    exact, model = exact_copy(model), model.freeze() if frozen else model
    for x_, state_ in [(odd(x), state), (x, odd(state))]:
        assert_near(model(x_, None, state_), exact(to_exact(x_ + 0), None, to_exact(state_ + 0)), 1e-5)


@pytest.mark.parametrize("odd", ODD.values(), ids=ODD)
@torch.no_grad()
def test_as_a_weight(odd, backend):
    model, x = backend.compile("input 3  gru(4)"), backend.randn(2, 3, 3)
    name = "layers.0.candidate.kernel"
    weight = odd(model.get_parameter(name).detach())
    want = torch.func.functional_call(exact_copy(model), {name: to_exact(weight + 0)}, to_exact(x))
    assert_near(torch.func.functional_call(model, {name: weight}, x), want, 1e-5)


@pytest.mark.parametrize(
    "loss", [lambda y: y.sgn(), lambda y: (torch.complex(y.detach(), y).conj() * (1 + 2j)).imag], ids=["sgn", "conj"]
)
def test_as_the_gradients_that_pytorch_makes(loss, backend):
    model, x = backend.compile("input 3  gru(1)"), backend.randn(1, 1, 3)
    exact = exact_copy(model)
    got, want = (
        torch.autograd.grad(loss(m(inputs)[0]).sum(), list(m.parameters()))
        for m, inputs in [(model, x), (exact, to_exact(x))]
    )
    assert_near(got, want, 1e-5)


def test_weights_that_are_converted_before_backward_are_refused(backend):
    model = backend.compile("input 3  gru(4)")
    y = model(backend.randn(2, 3, 3))[0]
    model.half()
    with pytest.raises(rnnc.InputError, match="may not change before backward"):
        y.sum().backward()


def test_a_tf1_cell_of_another_dtype_is_refused():
    cells, x = [rnnc.tf1.GRUCell(4, dtype=dtype) for dtype in (torch.float32, torch.float64)], torch.randn(2, 3, 5)
    with pytest.raises(rnnc.InputError, match=r"needs torch.float32 .* got torch.float64"):
        rnnc.tf1.bidirectional_dynamic_rnn(*cells, x)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    "convert, cause",
    [
        (torch.Tensor.to_sparse, "must be dense"),
        (torch.Tensor.to_sparse_csr, "must be dense"),
        (torch.nested.as_nested_tensor, "nested tensor"),
        (lambda x: torch.nested.as_nested_tensor(x, layout=torch.jagged), "nested tensor"),
        (lambda x: torch.nn.utils.rnn.pack_sequence(x.unbind()), "PackedSequence"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*(beta state|prototype stage)")
def test_other_layouts_are_refused_by_name(convert, cause, frozen):
    model = rnnc.compile("model M { input 3  gru(4) }")
    with pytest.raises(rnnc.InputTypeError, match=cause):
        (model.freeze() if frozen else model)(convert(torch.randn(2, 3, 3)))


def test_complex_and_whole_numbers_are_refused():
    with pytest.raises(rnnc.InputTypeError, match="weights must be real floats"):
        rnnc.nn.RNN(3, 4, dtype=torch.complex64)(torch.ones(2, 2, 3, dtype=torch.complex64))
    without_weights = rnnc.compile("cell c { state h: 1 \n h' = (h + x) / 2 \n output h' } model M { input 1 c }")
    with pytest.raises(rnnc.InputTypeError, match="input must be real floats"):
        without_weights(torch.ones(2, 2, 1, dtype=torch.int64))
