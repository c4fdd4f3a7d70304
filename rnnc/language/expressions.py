"""Evaluating expressions: numbers and options at compile time, vectors into IR."""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rnnc.errors import suggest
from rnnc.ir.graph import Graph, Node, Type, concat
from rnnc.ir.network import OptionValue
from rnnc.ir.ops import FUNCTIONS, fold
from rnnc.ir.source import Span
from rnnc.language import syntax
from rnnc.language.diagnostics import Mistakes, mistake
from rnnc.language.limits import MAX_NUMBER, MAX_SIZE

Value = OptionValue | Node

LITERALS: dict[str, OptionValue] = {"true": True, "false": False, "none": None}
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
}
_ORDER = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def spell(value: OptionValue) -> str:
    """An option as a spec would write it."""
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def describe(value: Value) -> str:
    if isinstance(value, Node):
        return f"a {list(value.type.shape)} matrix" if value.type.is_matrix else f"a vector of size {value.type.width}"
    return f"the function `{value}`" if isinstance(value, str) else spell(value)


def wrong_type(span: Span, value: Value, wanted: str, help: str = "") -> Mistakes:
    found = "" if span.text == describe(value) else f", but it is {describe(value)}"
    return mistake("type", f"`{span.text}` must be {wanted}{found}", span, help or f"give {wanted}")


def bind_arguments(
    call: syntax.Call, parameters: Sequence[str], optional: Collection[str] = ()
) -> dict[str, syntax.Expression]:
    """Match a call's arguments with parameter names, as Python does."""
    name, bound, by_keyword = call.function.text, dict[str, syntax.Expression](), False
    usage = f"write `{name}({', '.join(parameters)})`" if parameters else f"write `{name}` alone"
    for position, argument in enumerate(call.arguments):
        if argument.keyword:
            parameter, by_keyword = argument.keyword.text, True
            if parameter not in parameters:
                help = suggest(parameter, parameters) if parameters else usage
                raise mistake("argument", f"`{name}` has no option `{parameter}`", argument.keyword.span, help)
        elif by_keyword:
            raise mistake("argument", "an unnamed argument follows a named one", argument.span, "name it too")
        elif position < len(parameters):
            parameter = parameters[position]
        else:
            raise mistake("argument", f"`{name}` got too many arguments", argument.span, usage)
        if bound.setdefault(parameter, argument.value) is not argument.value:
            raise mistake("argument", f"`{parameter}` is given twice", argument.span, "remove one")
    for parameter in parameters:
        if parameter not in bound and parameter not in optional:
            raise mistake("argument", f"`{name}` needs `{parameter}`", call.span, usage)
    return bound


class Scope:
    """The names in force, and the meaning of expressions over them."""

    def __init__(self) -> None:
        self.values: dict[str, Value] = {}
        self.broken: set[str] = set()
        """Names whose definition had a mistake. Using one is not reported again."""

    def bind_options(self, definition: syntax.Definition, given: Mapping[str, OptionValue]) -> dict[str, OptionValue]:
        """Define each option as its given value, or else as its default, which may use the options before it."""
        options: dict[str, OptionValue] = {}
        for name, default in definition.options:
            if name.text in given:
                options[name.text] = given[name.text]
            elif default:
                options[name.text] = self.option(default)
            else:
                help = f"give it a default, or set it: `--set {name.text}=...` or `rnnc.load(path, {name.text}=...)`"
                raise mistake("argument", f"the option `{name.text}` has no value", name.span, help)
            self.declare(name, options[name.text])
        return options

    def declare(self, name: syntax.Name, value: Value) -> None:
        if name.text in self.values or name.text in LITERALS:
            raise mistake("duplicate", f"the name `{name.text}` is taken", name.span, "choose another name")
        self.values[name.text] = value

    def option(self, expression: syntax.Expression) -> OptionValue:
        value = self.evaluate(expression)
        if isinstance(value, Node):
            raise wrong_type(expression.span, value, "known at compile time", "use numbers and options only")
        return value

    def number(self, expression: syntax.Expression) -> int | float:
        value = self.evaluate(expression)
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise wrong_type(expression.span, value, "a number")
        return value

    def size(self, expression: syntax.Expression, least: int = 1) -> int:
        value = self.number(expression)
        if value != int(value) or value < least:
            help = "sizes have to divide exactly" if value != int(value) else ""
            raise wrong_type(expression.span, value, f"a whole number of at least {least}", help)
        if value > MAX_SIZE:
            raise mistake("limit", f"{value:,} is too large", expression.span, f"the limit is {MAX_SIZE:,}")
        return int(value)

    def chance(self, expression: syntax.Expression) -> float:
        value = self.number(expression)
        if not 0 <= value <= 1:
            raise wrong_type(expression.span, value, "from 0 to 1", "it is the chance to drop a unit")
        return value

    def flag(self, expression: syntax.Expression) -> bool:
        return _flag(self.evaluate(expression), expression.span)

    def activation(self, expression: syntax.Expression) -> str:
        value = self.evaluate(expression)
        if value is not None and not (isinstance(value, str) and len(FUNCTIONS[value].parameters) == 1):
            raise wrong_type(expression.span, value, "a function of one argument", "use one such as `tanh` or `relu`")
        return value or "identity"

    def vector(self, expression: syntax.Expression) -> Node:
        return _vector(self.evaluate(expression), expression.span)

    def evaluate(self, expression: syntax.Expression) -> Value:
        match expression:
            case syntax.Number():
                return _finite(lambda: expression.value, expression.span)
            case syntax.Name():
                return self._look_up(expression)
            case syntax.Unary(operator="not"):
                return not self.flag(expression.operand)
            case syntax.Unary():
                operand = _operand(self.evaluate(expression.operand), expression.operand.span)
                return -operand if expression.operator == "-" else operand
            case syntax.Join():
                return concat(self.vector(item) for item in expression.items)
            case syntax.Call():
                return self.call(expression)
            case syntax.Chain():
                value, span = self.evaluate(expression.first), expression.first.span
                for symbol, right in expression.rest:
                    value = self._binary(symbol, value, span, right)
                    span = replace(span, stop=right.span.stop)
                return value

    def call(self, call: syntax.Call) -> Value:
        name = self._look_up(call.function)
        if not isinstance(name, str):
            raise wrong_type(call.function.span, name, "a function", "use one such as `tanh`, `relu` or `identity`")
        function = FUNCTIONS[name]
        bound = bind_arguments(call, function.parameters)
        arguments = [bound[parameter] for parameter in function.parameters]
        operands = _broadcast([(self.evaluate(argument), argument.span) for argument in arguments])
        graph = next((operand.graph for operand in operands if isinstance(operand, Node)), None)
        home = graph or Graph()
        node = function.build(*(value if isinstance(value, Node) else home.constant(value) for value in operands))
        return node if graph else _finite(lambda: fold(node), call.span)

    def unknown(self, name: syntax.Name) -> Mistakes:
        help = suggest(name.text, [*self.values, *LITERALS, *FUNCTIONS])
        return mistake("unknown-name", f"`{name.text}` is not defined", name.span, help)

    def _look_up(self, name: syntax.Name) -> Value:
        if name.text in self.broken:
            raise Mistakes()
        if name.text in self.values:
            return self.values[name.text]
        if name.text in LITERALS:
            return LITERALS[name.text]
        if name.text in FUNCTIONS:
            return name.text
        raise self.unknown(name)

    def _binary(self, symbol: str, left: Value, span: Span, right: syntax.Expression) -> Value:
        if symbol == "and":
            return _flag(left, span) and self.flag(right)
        if symbol == "or":
            return _flag(left, span) or self.flag(right)
        if symbol == "@":
            return _product(left, span, self.evaluate(right), right.span)
        if symbol in _ARITHMETIC:
            a, b = _broadcast([(left, span), (self.evaluate(right), right.span)])
            if symbol == "/" and b == 0:
                raise mistake("arithmetic", f"`{right.span.text}` is zero", right.span, "divide by something else")
            if isinstance(a, Node) or isinstance(b, Node):
                node: Node = _ARITHMETIC[symbol](a, b)
                return node
            return _finite(lambda: _ARITHMETIC[symbol](a, b), replace(span, stop=right.span.stop))
        if isinstance(left, Node):
            raise wrong_type(span, left, "known at compile time", "compare options, or use `min`, `max` or `clip`")
        if symbol in _ORDER:
            return bool(_ORDER[symbol](_operand(left, span), self.number(right)))
        return (left == self.option(right)) == (symbol == "==")


def _flag(value: Value, span: Span) -> bool:
    if not isinstance(value, bool):
        raise wrong_type(span, value, "true or false", "give `true` or `false`, or compare: `option != none`")
    return value


def _operand(value: Value, span: Span) -> Node | int | float:
    if isinstance(value, bool) or not isinstance(value, Node | int | float):
        raise wrong_type(span, value, "a number or a vector")
    return value


def _vector(value: Value, span: Span) -> Node:
    if not isinstance(value, Node) or value.type.is_matrix:
        help = "a matrix goes on the right of `@`, as in `h @ kernel`" if isinstance(value, Node) else ""
        raise wrong_type(span, value, "a vector", help)
    return value


def _finite(compute: Callable[[], int | float], span: Span) -> int | float:
    try:
        value = compute()
    except (ArithmeticError, ValueError):
        value = float("nan")
    if not abs(value) <= MAX_NUMBER:
        raise mistake("arithmetic", f"`{span.text}` has no value in float32", span, f"stay within {MAX_NUMBER:g}")
    return value


def _broadcast(values: list[tuple[Value, Span]]) -> list[Node | int | float]:
    """The operands of a pointwise op. They have one shape, except that size 1 goes with any vector."""
    operands = [(_operand(value, span), span) for value, span in values]
    nodes = [(operand, span) for operand, span in operands if isinstance(operand, Node)]
    if len({node.type.shape for node, _ in nodes}) <= 1:
        return [operand for operand, _ in operands]
    widest, widest_span = max(nodes, key=lambda pair: pair[0].type.shape != (1,))
    for node, span in nodes:
        if node.type.shape != widest.type.shape and (node.type.shape != (1,) or widest.type.is_matrix):
            message = f"`{widest_span.text}` is {describe(widest)}, but `{span.text}` is {describe(node)}"
            raise mistake("shape-mismatch", message, span, "make the sizes equal, for example with `linear(...)`")
    return [v.sum() if isinstance(v, Node) and v.type.shape == (1,) else v for v, _ in operands]


def _product(left: Value, left_span: Span, matrix: Value, span: Span) -> Node:
    vector = _vector(left, left_span)
    if not isinstance(matrix, Node) or not matrix.type.is_matrix:
        raise wrong_type(span, matrix, "a matrix", "declare it with `param name: [rows, columns]`, or use `*`")
    rows, columns = matrix.type.shape
    if rows != vector.type.width:
        message = f"`{left_span.text}` has size {vector.type.width}, but `{span.text}` has {rows} rows"
        raise mistake("shape-mismatch", message, span, f"declare `{span.text}` as [{vector.type.width}, {columns}]")
    return vector @ matrix


def as_rows(value: Value, span: Span, graph: Graph, width: int | None = None) -> Node:
    """`value` as a vector for each batch row. A number fills `width` units."""
    if width and isinstance(value, int | float) and not isinstance(value, bool):
        return graph.constant(value).spread(Type((width,), per_row=True))
    vector = _vector(value, span)
    return vector.spread(replace(vector.type, per_row=True))
