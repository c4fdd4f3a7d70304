"""A cell's weights: `param`, and the functions that declare or rearrange them."""

from collections.abc import Callable
from dataclasses import replace

from rnnc.errors import suggest
from rnnc.ir.graph import ROWS, Graph, Node, Type, concat
from rnnc.ir.network import Weight
from rnnc.ir.step import weight_key
from rnnc.language import syntax
from rnnc.language.diagnostics import mistake
from rnnc.language.expressions import Scope, bind_arguments, wrong_type
from rnnc.language.reserved import check_attribute

_INITIALIZERS = {
    "glorot_uniform": ("glorot_uniform", 0.0),
    "orthogonal": ("orthogonal", 0.0),
    "zeros": ("constant", 0.0),
    "ones": ("constant", 1.0),
}
_EPSILON = 1e-5


class Weights:
    def __init__(self, scope: Scope, graph: Graph, default_width: syntax.Expression | None) -> None:
        self.scope, self.graph, self.default_width = scope, graph, default_width
        self.declared: dict[str, Weight] = {}
        self.functions: dict[str, Callable[[syntax.Call], Node]] = {
            "linear": self._linear,
            "layer_norm": self._norm,
            "rms_norm": self._norm,
            "transpose": self._transpose,
        }
        self._prefixes: set[str] = set()
        self._default_names: dict[str, syntax.Name] = {}

    def offer_name(self, name: syntax.Name | None) -> None:
        """The name that one `linear` and one norm may take. Their weights differ, so they can share it."""
        self._default_names = {"linear": name, "norm": name} if name else {}

    def param(self, statement: syntax.Param) -> None:
        shape = tuple(self.scope.size(item) for item in statement.shape.items)
        if len(shape) > 2:
            raise mistake("type", "a param is a vector or a matrix", statement.shape.span, "give one or two sizes")
        check_attribute(statement.name)
        self._declare(statement.name, Weight(statement.name.text, shape, *self._initializer(statement, shape)))

    def _initializer(self, statement: syntax.Param, shape: tuple[int, ...]) -> tuple[str, float]:
        match statement.initializer:
            case None:
                return _INITIALIZERS["glorot_uniform"]
            case syntax.Name(text="orthogonal") as name if len(shape) == 1:
                raise mistake("type", "only a matrix can be orthogonal", name.span, "use `uniform(a)` or `ones`")
            case syntax.Name(text=text) if text in _INITIALIZERS:
                return _INITIALIZERS[text]
            case syntax.Call(function=syntax.Name(text="uniform")) as call:
                return "uniform", abs(self.scope.number(bind_arguments(call, ["a"])["a"]))
            case syntax.Name(text=text) as name if text not in self.scope.values and text not in self.scope.broken:
                help = suggest(text, [*_INITIALIZERS, "uniform(a)"])
                raise mistake("unknown-name", f"there is no initializer `{text}`", name.span, help)
            case expression:
                return "constant", self.scope.number(expression)

    def _declare(self, name: syntax.Name, weight: Weight) -> Node:
        parts = weight.name.split(".")
        prefixes = {".".join(parts[:length]) for length in range(1, len(parts))}
        if weight.name in self.declared or weight.name in self._prefixes or prefixes & self.declared.keys():
            help = "choose another name; `linear` and the norms take one as `name = ...`"
            raise mistake("duplicate", f"`{weight.name}` clashes with an earlier weight", name.span, help)
        value = self.graph.leaf("weight", weight_key(len(self.declared)), Type(weight.shape), weight.name)
        self.scope.declare(replace(name, text=weight.name), value)
        self.declared[weight.name] = weight
        self._prefixes |= prefixes
        return value

    def _name(self, call: syntax.Call, given: syntax.Expression | None, kind: str) -> syntax.Name:
        name = given or self._default_names.pop(kind, None)
        if not isinstance(name, syntax.Name):
            message = f"this `{call.function.text}` needs a name for its weights"
            raise mistake("argument", message, (given or call).span, "add `name = something`")
        check_attribute(name)
        return name

    def _linear(self, call: syntax.Call) -> Node:
        scope, keywords = self.scope, ("num_units", "bias", "heads", "name")
        named = tuple(argument for argument in call.arguments if argument.keyword)
        options = bind_arguments(replace(call, arguments=named), keywords, optional=keywords)
        name = self._name(call, options.get("name"), "linear")
        operands = [scope.vector(argument.value) for argument in call.arguments if not argument.keyword]
        if not operands:
            raise mistake("argument", "`linear` needs a vector", call.span, "write `linear(x, h)`")
        if not (size := options.get("num_units", self.default_width)):
            raise mistake("argument", "`linear` needs a width", call.span, "add `num_units = ...`")
        width, heads = scope.size(size), scope.size(options["heads"]) if "heads" in options else 1
        for uneven in (n for n in (width, *(operand.type.width for operand in operands)) if n % heads):
            message = f"a size of {uneven} does not divide into {heads} heads"
            raise mistake(
                "shape-mismatch", message, options["heads"].span, "each head takes an equal part of each size"
            )
        joined = concat(operands)
        kernel = self._declare(
            name, Weight(f"{name.text}.kernel", (joined.type.width // heads, width), "glorot_uniform")
        )
        if heads > 1:
            blocks, start = [], 0
            for operand in operands:
                blocks.append(
                    kernel.slice(start, start := start + operand.type.width // heads, ROWS).block_diagonal(heads)
                )
            kernel = concat(blocks, ROWS)
        result = joined @ kernel
        if "bias" not in options or scope.flag(options["bias"]):
            result += self._declare(name, Weight(f"{name.text}.bias", (width,), "constant"))
        return result

    def _transpose(self, call: syntax.Call) -> Node:
        argument = bind_arguments(call, ["matrix"])["matrix"]
        if not isinstance(matrix := self.scope.evaluate(argument), Node) or not matrix.type.is_matrix:
            raise wrong_type(argument.span, matrix, "a matrix")
        return matrix.transpose()

    def _norm(self, call: syntax.Call) -> Node:
        centres = call.function.text == "layer_norm"
        keywords = ["epsilon", *["bias"] * centres, "name"]
        options = bind_arguments(call, ["v", *keywords], optional=keywords)
        name, v = self._name(call, options.get("name"), "norm"), self.scope.vector(options["v"])
        epsilon = self.scope.number(options["epsilon"]) if "epsilon" in options else _EPSILON
        if epsilon < 0:
            raise wrong_type(options["epsilon"].span, epsilon, "at least 0")
        centred, spread = (v - v.mean(), v.variance()) if centres else (v, (v * v).mean())
        gamma = self._declare(name, Weight(f"{name.text}.gamma", v.type.shape, "constant", 1.0))
        result = centred * (1 / (spread + epsilon).apply("sqrt")) * gamma
        if centres and ("bias" not in options or self.scope.flag(options["bias"])):
            result += self._declare(name, Weight(f"{name.text}.beta", v.type.shape, "constant"))
        return result
