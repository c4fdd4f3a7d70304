"""State as users see it: TensorFlow's nested tuples."""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

from rnnc.errors import InputTypeError
from rnnc.ir.network import Group, StateTree, format_state, leaves


class LSTMStateTuple(NamedTuple):
    """An LSTM's state, in TensorFlow's order. PyTorch's is the other way round."""

    c: Any
    h: Any


@cache
def _tuple_class(name: str, fields: tuple[str, ...]) -> Any:
    if name == "LSTMStateTuple":
        return LSTMStateTuple
    # Pickle cannot import this class, so it is told how to make it.
    methods = {"__slots__": (), "__reduce__": lambda self: (_rebuild, (name, fields, tuple(self)))}
    return type(name, (namedtuple(name, fields),), methods)


def _rebuild(name: str, fields: tuple[str, ...], items: tuple[Any, ...]) -> Any:
    return _tuple_class(name, fields)(*items)


def map_state(function: Callable[..., Any], state: Any, *others: Any) -> Any:
    """Apply `function` to every leaf of a state, or of several states at once, and keep the nesting.

    >>> state = rnnc.map_state(torch.Tensor.detach, state)
    """
    if not isinstance(state, tuple | list):
        return None if state is None else function(state, *others)
    if any(not isinstance(other, tuple | list) or len(other) != len(state) for other in others):
        raise InputTypeError("map_state needs states that nest in the same way")
    items = [map_state(function, *parts) for parts in zip(state, *others, strict=True)]
    return type(state)(*items) if hasattr(state, "_fields") else type(state)(items)


class StateLayout:
    """Converts between nested state and its leaves in order."""

    def __init__(self, tree: StateTree, path: str = "") -> None:
        self.tree, self.path = tree, path
        self.children: list[StateLayout] | None = None
        self.fields: tuple[str, ...] = ()
        self.widths = list(leaves(tree))
        self.paths = [path]
        if isinstance(tree, Group):
            names = [f".{field}" for field in tree.fields] or [f"[{n}]" for n in range(len(tree.items))]
            self.children = [StateLayout(item, path + name) for item, name in zip(tree.items, names, strict=True)]
            self.paths = [path for child in self.children for path in child.paths]
            self.fields, self.make = tree.fields, _tuple_class(tree.name, tree.fields) if tree.name else None

    def nest(self, flat: Iterator[Any]) -> Any:
        if self.children is None:
            return next(flat)
        items = [child.nest(flat) for child in self.children]
        return self.make(*items) if self.make else tuple(items)

    def flatten(self, state: Any, name: str) -> list[Any]:
        """The leaves, with None for each one of an absent subtree."""
        if state is None:
            return [None] * len(self.widths)
        is_nested = isinstance(state, tuple | list)
        if self.children is None and not is_nested:
            return [state]
        fits = self.children is not None and is_nested and len(state) == len(self.children)
        if self.children is None or not fits or getattr(state, "_fields", ()) != self.fields:
            raise InputTypeError(self._mismatch(state, name))
        return [leaf for child, item in zip(self.children, state, strict=True) for leaf in child.flatten(item, name)]

    def _mismatch(self, state: Any, name: str) -> str:
        found = type(state).__name__ + (f" of {len(state)}" if isinstance(state, tuple | list) else "")
        message = f"{name}{self.path} must be {format_state(self.tree)}, but it is a {found}"
        if self.fields == ("c", "h") and type(state) in (tuple, list):
            message += ". Write rnnc.LSTMStateTuple(c, h): PyTorch's order is (h, c), and a swap would go unnoticed"
        return message
