"""Walks the op table and the language's functions."""

import pytest
import torch
from support import assert_near
from torch.nn import functional

from rnnc.backends.source import load
from rnnc.backends.torch.emit import function_source
from rnnc.ir.graph import ROWS, Graph, Type, concat
from rnnc.ir.ops import FUNCTIONS, OPS, fold

ROW, MATRIX = Type((3,), per_row=True), Type((3, 4))
EXAMPLES = {
    "select": ([Type((3,), per_row=True, boolean=True), ROW, ROW], lambda a, b, c: a.select(b, c)),
    "spread": ([Type((), per_row=True)], lambda v: v.spread(ROW)),
    "slice": ([ROW, MATRIX], lambda v, w: w.slice(1, 2, ROWS)),
    "concat": ([ROW, ROW], lambda a, b: concat([a, b])),
    "matmul": ([ROW, MATRIX], lambda v, w: v @ w),
    "block_diagonal": ([MATRIX], lambda w: w.block_diagonal(2)),
    "variance": ([ROW], lambda v: v.variance()),
    "transpose": ([MATRIX], lambda w: w.transpose()),
    "sum": ([ROW], lambda v: v.sum()),
}


def evaluate(leaves, nodes, tensors):
    return load(function_source(leaves, nodes))["run"](*tensors)


def sample(type):
    shape = (2, 5, type.width) if type.per_row else type.shape
    return torch.rand(shape, dtype=torch.float64) * 2 + 0.1


@pytest.mark.parametrize("name", [name for name, op in OPS.items() if op.vjp])
def test_derivative_matches_finite_differences(name):
    arity = 2 if "{1}" in str(OPS[name].torch) else 1
    types, build = EXAMPLES.get(name, ([ROW] * arity, lambda first, *rest: first.apply(name, *rest)))
    graph = Graph()
    anchor = graph.leaf("sequence", "anchor", ROW)
    node = build(*(graph.leaf("sequence", f"v{n}", type) for n, type in enumerate(types)))
    assert node.op == name
    cotangent = graph.leaf("sequence", "g", node.type)
    leaves = [anchor, cotangent, *node.args]
    shift = 0 if name in ("log", "sqrt", "div") else 1.1  # both signs, where the op takes them
    tensors = [sample(leaf.type) > 1 if leaf.type.boolean else sample(leaf.type) - shift for leaf in leaves]

    def loss(position, step):
        moved = [tensor + step if n == position else tensor for n, tensor in enumerate(tensors)]
        return (evaluate(leaves, [node], moved)[0] * tensors[1]).sum()

    for position, derivative in enumerate(OPS[name].vjp(cotangent, node, *node.args), 2):
        assert (derivative is None) == leaves[position].type.boolean
        if derivative is not None:
            direction = torch.randn_like(tensors[position])
            numeric = (loss(position, 1e-6 * direction) - loss(position, -1e-6 * direction)) / 2e-6
            torch.testing.assert_close((evaluate(leaves, [derivative], tensors)[0] * direction).sum(), numeric)


def test_only_comparisons_and_the_ops_of_later_passes_lack_a_derivative():
    lacking = {name for name, op in OPS.items() if not op.vjp}
    assert lacking == {
        "less",
        "total",
        "outer",
        "outers",
        "diagonal_blocks",
        "matmul_heads",
        "outer_heads",
        "sweep",
        "bundle",
        "item",
    }


EXPECTED = {
    **{name: getattr(torch, name) for name in ("sigmoid", "tanh", "relu", "exp", "log", "sqrt", "abs")},
    **{name: getattr(functional, name) for name in ("softplus", "logsigmoid", "silu", "gelu", "elu")},
    "identity": lambda v: v,
    "hard_sigmoid": lambda v: (0.2 * v + 0.5).clamp(0, 1),
    "min": torch.minimum,
    "max": torch.maximum,
    "clip": torch.clamp,
}
POINTS = [-80, -20, -5, -1.5, -0.21, -0.19, -1e-4, 0, 1e-6, 0.1, 0.7, 3.6, 9, 30, 80, torch.nan]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_matches_pytorch(name, backend):
    extra = [-0.5, 2.0][: len(FUNCTIONS[name].parameters) - 1]
    call = f"{name}({', '.join(['x + h', *map(str, extra)])})"
    model = backend.compile(f"cell c {{ state h: 16 \n h' = {call} \n output h' }} model M {{ input 16 c }}")
    x = torch.tensor([POINTS], device=backend.device, requires_grad=True)
    exact = x.detach().cpu().double().requires_grad_()
    got, want = model.step(x)[0], EXPECTED[name](exact, *map(torch.tensor, extra))
    torch.testing.assert_close(got.cpu().double(), want, rtol=1e-5, atol=2e-7, equal_nan=True)
    finite = [n for n, point in enumerate(POINTS) if point == point and (point > 0 or name not in ("log", "sqrt"))]
    assert_near(
        torch.autograd.grad(got.sum(), x)[0][0, finite], torch.autograd.grad(want.sum(), exact)[0][0, finite], 1e-5
    )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_folds_on_numbers(name):
    arguments, graph = [0.7, -0.5, 0.6][: len(FUNCTIONS[name].parameters)], Graph()
    folded = fold(FUNCTIONS[name].build(*map(graph.constant, arguments)))
    assert folded == pytest.approx(float(EXPECTED[name](*torch.tensor(arguments, dtype=torch.float64))))


def test_tanh_is_accurate_relative_to_tiny_inputs(backend):
    model = backend.compile("cell c { state h: 64 \n h' = tanh(x + h) \n output h' } model M { input 64 c }")
    x = torch.logspace(-20, 0, 64, device=backend.device)[None]
    torch.testing.assert_close(model.step(x)[0].double(), x.double().tanh(), rtol=3e-6, atol=0)
