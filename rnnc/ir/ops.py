"""The op table: each op's value on constants, its derivative, and its spelling in every backend."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rnnc.ir.graph import ROWS, Node, concat, spans, walk

Vjp = Callable[..., Sequence[Node | None]]
"""(cotangent, result, *arguments) -> the cotangent of each argument, before any broadcast is summed away."""


@dataclass(frozen=True)
class Op:
    """A primitive. A spelling is a format string over the arguments, or a function that makes one for a node."""

    name: str
    torch: str | Callable[[Node], str]
    triton: str = ""
    vjp: Vjp | None = None
    fold: Callable[..., float] | None = None
    """The op on plain numbers. Pointwise ops have it, and no others."""
    precedence: int = 0
    """How tightly an infix spelling binds, or 0 for a call."""
    collective: bool = False
    """Reads more than one unit, so a loop that is cut by units has to exchange its argument."""


def _infix(name: str, symbol: str, precedence: int, fold: Callable[..., float], vjp: Vjp | None = None) -> Op:
    return Op(name, f"{{0}} {symbol} {{1}}", f"{{0}} {symbol} {{1}}", vjp, fold, precedence)


def _unary(name: str, triton: str, fold: Callable[[float], float], vjp: Callable[[Node, Node, Node], Node]) -> Op:
    return Op(name, f"torch.{name}({{0}})", f"{triton}({{0}})", lambda g, out, x: [vjp(g, out, x)], fold)


def _either(second_wins: Node, g: Node) -> list[Node]:
    return [second_wins.select(0, g), second_wins.select(g, 0)]


def _pad(g: Node, out: Node, whole: Node) -> list[Node]:
    axis, start, stop = out.attrs
    before, after = (
        [g.graph.zeros(g.type.resized(axis, size))] if size else [] for size in (start, whole.type.shape[axis] - stop)
    )
    return [concat([*before, g, *after], axis)]


def _spell_slice(node: Node) -> str:
    axis, start, stop = node.attrs
    return f"{{0}}[{'' if axis == ROWS else '..., '}{start}:{stop}]"


def _places(node: Node) -> str:
    return ", ".join(f"{{{n}}}" for n in range(len(node.args)))


def _spell_concat(node: Node) -> str:
    return f"torch.cat(({_places(node)}), {node.attrs[0]})"


def _spell_spread(node: Node) -> str:
    shape = ", ".join(map(str, node.type.shape or (1,)))
    return f"spread({{0}}, ({'*rows, ' if node.type.per_row else ''}{shape},), like)"


def _spell_sum(node: Node) -> str:
    return "torch.sum({0}).view(1)" if node.args[0].type.is_matrix else "torch.sum({0}, -1, keepdim=True)"


_TABLE = [
    _infix("less", "<", 1, operator.lt),
    _infix("add", "+", 2, operator.add, lambda g, out, a, b: [g, g]),
    _infix("sub", "-", 2, operator.sub, lambda g, out, a, b: [g, -g]),
    _infix("mul", "*", 3, operator.mul, lambda g, out, a, b: [g * b, g * a]),
    _infix("div", "/", 3, operator.truediv, lambda g, out, a, b: [g / b, -(g / b) * out]),
    Op("neg", "-{0}", "-{0}", lambda g, out, x: [-g], operator.neg, precedence=4),
    _unary("sigmoid", "sigmoid", lambda x: 0.5 + 0.5 * math.tanh(x / 2), lambda g, out, x: g * out * (1 - out)),
    _unary("tanh", "tanh", math.tanh, lambda g, out, x: g * (1 - out * out)),
    _unary("relu", "relu", lambda x: max(x, 0), lambda g, out, x: (x > 0).select(g, 0)),
    _unary("exp", "tl.exp", math.exp, lambda g, out, x: g * out),
    _unary("expm1", "expm1", math.expm1, lambda g, out, x: g * x.apply("exp")),
    _unary("log", "tl.log", math.log, lambda g, out, x: g / x),
    _unary("sqrt", "tl.sqrt", math.sqrt, lambda g, out, x: 0.5 * g / out),
    _unary("abs", "tl.abs", abs, lambda g, out, x: (x < 0).select(-g, (x > 0).select(g, 0))),
    _unary("erf", "tl.erf", math.erf, lambda g, out, x: g * (2 / math.sqrt(math.pi)) * (-(x * x)).apply("exp")),
    Op(
        "softplus",
        "softplus({0})",
        "softplus({0})",
        lambda g, out, x: [g * x.apply("sigmoid")],
        lambda x: max(x, 0) + math.log1p(math.exp(-abs(x))),
    ),
    # As in TensorFlow, a tie sends the whole gradient to the first argument, so a clip passes it at its bounds.
    Op("max", "maximum({0}, {1})", "maximum({0}, {1})", lambda g, out, a, b: _either(a < b, g), max),
    Op("min", "minimum({0}, {1})", "minimum({0}, {1})", lambda g, out, a, b: _either(a > b, g), min),
    Op(
        "select",
        "torch.where({0}, {1}, {2})",
        "tl.where({0}, {1}, {2})",
        lambda g, out, which, a, b: [None, which.select(g, 0), which.select(0, g)],
        lambda which, a, b: a if which else b,
    ),
    Op("spread", _spell_spread, vjp=lambda g, out, x: [g]),
    Op("slice", _spell_slice, vjp=_pad),
    Op(
        "concat",
        _spell_concat,
        vjp=lambda g, out, *parts: [g.slice(start, stop, *out.attrs) for _, start, stop in spans(parts, *out.attrs)],
    ),
    Op("matmul", "matmul({0}, {1})", vjp=lambda g, out, v, w: [g @ w.transpose(), v.outer(g)], collective=True),
    Op("sum", _spell_sum, vjp=lambda g, out, x: [g.spread(x.type)], collective=True),
    Op(
        "variance",
        "variance({0})",
        vjp=lambda g, out, x: [g * (2 / x.type.width) * (x - x.mean())],
        collective=True,
    ),
    Op(
        "block_diagonal",
        lambda node: f"block_diagonal({{0}}, {node.attrs[0]})",
        vjp=lambda g, out, w: [g.diagonal_blocks(*out.attrs)],
    ),
    Op("transpose", "torch.t({0})", vjp=lambda g, out, w: [g.transpose()]),
    # Only derivatives hold these four, and second derivatives are left to PyTorch.
    Op("diagonal_blocks", lambda node: f"diagonal_blocks({{0}}, {node.attrs[0]})"),
    Op("total", "torch.sum(torch.flatten({0}, 0, -2), 0)", collective=True),
    Op("outer", "outer({0}, {1}, like)", collective=True),
    Op("outers", lambda node: f"outers(outer, like, {_places(node)})", collective=True),
    # Only the host's side of a program holds these.
    Op("matmul_heads", lambda node: f"matmul_heads(batched, {{0}}, {{1}}, {node.attrs[0]}, {node.attrs[1]})"),
    Op("outer_heads", lambda node: f"outer_heads(batched, like, {node.attrs[0]}, {_places(node)})"),
    Op("sweep", lambda node: f"sweeps[{node.attrs[0]}](like, None, {_places(node)})"),
    Op("bundle", lambda node: f"bundles[{node.attrs[0]}](like, {_places(node)})"),
    Op("item", lambda node: f"{{0}}[{node.attrs[0]}]"),
]
OPS = {op.name: op for op in _TABLE}

LEAVES = ("sequence", "state", "weight")
"""What the caller supplies. These, `constant`, `final` (a state after the loop) and `noisy` are not in OPS."""
SUMS = frozenset(["sum", "variance"])


def is_pointwise(node: Node) -> bool:
    return node.op in OPS and OPS[node.op].fold is not None


def is_collective(node: Node) -> bool:
    return node.op in OPS and OPS[node.op].collective


def is_row_sum(node: Node) -> bool:
    return node.op in SUMS and node.type.per_row


def fold(root: Node) -> float:
    """The value of a pointwise expression over constants."""
    values: dict[Node, float] = {}
    for node in walk([root]):
        if node.op == "constant":
            values[node] = node.attrs[0]
        else:
            function = OPS[node.op].fold
            assert function is not None
            values[node] = function(*(values[arg] for arg in node.args))
    return values[root]


@dataclass(frozen=True)
class Function:
    """A pointwise function of the language. It is built from primitives, whose derivatives and backends it gets."""

    parameters: tuple[str, ...]
    build: Callable[..., Node]


def _primitive(name: str, *parameters: str) -> Function:
    return Function(parameters, lambda first, *rest: first.apply(name, *rest))


def _clip(v: Node, low: Node | float, high: Node | float) -> Node:
    return v.apply("max", low).apply("min", high)


FUNCTIONS = {
    **{name: _primitive(name, "v") for name in ("sigmoid", "tanh", "relu", "exp", "log", "sqrt", "abs", "softplus")},
    **{name: _primitive(name, "a", "b") for name in ("min", "max")},
    "identity": Function(("v",), lambda v: v),
    "logsigmoid": Function(("v",), lambda v: -(-v).apply("softplus")),
    "silu": Function(("v",), lambda v: v * v.apply("sigmoid")),
    "gelu": Function(("v",), lambda v: 0.5 * v * (1 + (v * math.sqrt(0.5)).apply("erf"))),
    "elu": Function(("v",), lambda v: (v > 0).select(v, v.apply("min", 0).apply("expm1"))),
    "clip": Function(("v", "low", "high"), _clip),
    "hard_sigmoid": Function(("v",), lambda v: _clip(0.2 * v + 0.5, 0, 1)),
}
