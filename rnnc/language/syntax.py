"""The syntax tree."""

from __future__ import annotations

from dataclasses import dataclass

from rnnc.ir.source import Span


@dataclass(frozen=True)
class Syntax:
    span: Span


@dataclass(frozen=True)
class Name(Syntax):
    text: str


@dataclass(frozen=True)
class Number(Syntax):
    value: int | float


@dataclass(frozen=True)
class Unary(Syntax):
    operator: str
    operand: Expression


@dataclass(frozen=True)
class Chain(Syntax):
    """`a + b - c`, kept flat so that a long sum needs no deep recursion."""

    first: Expression
    rest: tuple[tuple[str, Expression], ...]


@dataclass(frozen=True)
class Argument(Syntax):
    keyword: Name | None
    value: Expression


@dataclass(frozen=True)
class Call(Syntax):
    function: Name
    arguments: tuple[Argument, ...]


@dataclass(frozen=True)
class Join(Syntax):
    items: tuple[Expression, ...]


Expression = Name | Number | Unary | Chain | Call | Join


@dataclass(frozen=True)
class StateDeclaration(Syntax):
    tuple_name: Name | None
    fields: tuple[tuple[Name, Expression], ...]


@dataclass(frozen=True)
class Param(Syntax):
    name: Name
    shape: Join
    initializer: Expression | None


@dataclass(frozen=True)
class Assign(Syntax):
    targets: tuple[Name, ...]
    value: Expression


@dataclass(frozen=True)
class Output(Syntax):
    value: Expression


@dataclass(frozen=True)
class Conditional(Syntax):
    branches: tuple[tuple[Expression, Block], ...]
    otherwise: Block


Statement = StateDeclaration | Param | Assign | Output | Conditional
Block = tuple[Statement, ...]


@dataclass(frozen=True)
class InputDeclaration(Syntax):
    size: Expression


@dataclass(frozen=True)
class TimeMajor(Syntax):
    pass


@dataclass(frozen=True)
class Layer(Syntax):
    label: Name | None
    call: Call
    body: Body | None


Body = tuple[InputDeclaration | TimeMajor | Layer, ...]


@dataclass(frozen=True)
class Definition:
    name: Name
    options: tuple[tuple[Name, Expression | None], ...]


@dataclass(frozen=True)
class CellDefinition(Definition):
    block: Block


@dataclass(frozen=True)
class ModelDefinition(Definition):
    body: Body


@dataclass(frozen=True)
class File:
    cells: dict[str, CellDefinition]
    models: dict[str, ModelDefinition]
