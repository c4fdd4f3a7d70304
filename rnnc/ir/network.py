"""A checked model: its cells, its weights, and the layers that values flow through."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from rnnc.ir.graph import Node
from rnnc.ir.source import Source
from rnnc.ir.step import OUTPUT, Step

OptionValue = bool | int | float | str | None
"""A string is the name of a function."""


@dataclass(frozen=True)
class Weight:
    name: str
    shape: tuple[int, ...]
    initializer: str
    """`glorot_uniform`, `orthogonal`, `uniform` or `constant`; the last two take `scale`."""
    scale: float = 0.0

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Noise:
    """A random mask that is false with chance `p`, drawn anew for each step unless `per_sequence`."""

    width: int
    p: float
    per_sequence: bool
    per_row: bool = True


@dataclass(frozen=True)
class Group:
    """A tuple of states. A named one, such as LSTMStateTuple, has `fields`."""

    items: tuple[StateTree, ...]
    name: str = ""
    fields: tuple[str, ...] = ()


StateTree = int | Group
"""How state nests, with a width at each leaf."""


def leaves(tree: StateTree) -> Iterator[int]:
    if isinstance(tree, Group):
        for item in tree.items:
            yield from leaves(item)
    else:
        yield tree


def format_state(tree: StateTree) -> str:
    """As in `(LSTMStateTuple(c=[B, 16], h=[B, 16]), [B, 32])`."""
    if not isinstance(tree, Group):
        return f"[B, {tree}]"
    items = [format_state(item) for item in tree.items]
    if tree.name:
        return f"{tree.name}({', '.join(f'{field}={item}' for field, item in zip(tree.fields, items, strict=True))})"
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


@dataclass(frozen=True, eq=False)
class Cell:
    """A cell with its options and input width settled."""

    name: str
    call: str
    """The name with the options that were given, as in `lstm(64, num_proj = 16)`."""
    options: dict[str, OptionValue]
    is_builtin: bool
    input: Node
    step: Step
    state: StateTree
    weights: tuple[Weight, ...]
    noises: tuple[Noise, ...]

    @property
    def input_width(self) -> int:
        return self.input.type.width

    @property
    def output_width(self) -> int:
        return self.step.results[OUTPUT].type.width


@dataclass(frozen=True, eq=False)
class Layer:
    """Base of all layers. A layer also stands for the value that it gives."""

    sources: tuple[Layer, ...]
    width: int


@dataclass(frozen=True, eq=False)
class Input(Layer):
    ids: bool


@dataclass(frozen=True, eq=False)
class Weighted(Layer):
    path: str
    """Where its weights live in the module, such as `layers.1.fw.0`."""
    weights: tuple[Weight, ...]


@dataclass(frozen=True, eq=False)
class Scan(Weighted):
    """A cell run over the sequence."""

    cell: Cell
    backward: bool


@dataclass(frozen=True, eq=False)
class Embedding(Weighted):
    pass


@dataclass(frozen=True, eq=False)
class Dense(Weighted):
    activation: str


@dataclass(frozen=True, eq=False)
class Dropout(Layer):
    p: float


class Softmax(Layer):
    pass


class Join(Layer):
    pass


class Add(Layer):
    pass


class ZeroPadding(Layer):
    """Zeros at the steps that are not real."""


@dataclass(frozen=True, eq=False)
class Last(Layer):
    """One step of each row. `ends` has a (width, backward) for each run of columns; backward ones take the first."""

    ends: tuple[tuple[int, bool], ...]


@dataclass(frozen=True, eq=False)
class Network:
    name: str
    source: Source
    options: dict[str, OptionValue]
    time_major: bool
    input: Input
    layers: tuple[Layer, ...]
    """In the order written, which is also the order of the leaves of `state`."""
    outputs: tuple[Layer, ...]
    """One value, or the two of an unjoined bidirectional layer."""
    per_step: bool
    """Whether the outputs still have a time axis."""
    state: StateTree

    @property
    def scans(self) -> list[Scan]:
        return [layer for layer in self.layers if isinstance(layer, Scan)]

    @property
    def weights(self) -> dict[str, Weight]:
        """By their public names."""
        owners = (layer for layer in self.layers if isinstance(layer, Weighted))
        return {f"{layer.path}.{weight.name}": weight for layer in owners for weight in layer.weights}
