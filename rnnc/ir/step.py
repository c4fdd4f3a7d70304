"""One time step of a recurrence, before and after hoisting."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from rnnc.ir.graph import Graph, Node, Rule, dependents, rewrite, walk
from rnnc.ir.ops import is_collective

INPUT, OUTPUT, LIVE, RESET = "x", "y", "live", "reset"
"""Keys of the sequences that a step reads and writes. The other keys come from the functions below."""


def state_key(index: int) -> str:
    return f"state {index}"


def history_key(index: int) -> str:
    return f"history {index}"


def weight_key(index: int) -> str:
    return f"weight {index}"


def noise_key(index: int) -> str:
    return f"noise {index}"


def saved_key(index: int) -> str:
    return f"saved {index}"


def is_saved(key: str) -> bool:
    return key.startswith("saved ")


def gradient_key(key: str) -> str:
    return f"d {key}"


@dataclass(frozen=True)
class State:
    """A value carried from step to step. Its key names the initial value going in and the final one coming out."""

    value: Node
    next: Node

    @property
    def key(self) -> str:
        return str(self.value.attrs[0])


@dataclass(frozen=True)
class Step:
    """What happens at one time step. The derivative of a Step is another Step, run in the opposite direction."""

    states: tuple[State, ...]
    results: dict[str, Node]
    """A per-row result makes a sequence. Any other is a sum over all rows and steps."""
    live: Node | None = None
    """Whether this step is a real one for the row, once steps are masked."""
    wide: frozenset[str] = frozenset()
    """The keys of the results and input sequences that stay float32 in a 16-bit model."""

    @property
    def graph(self) -> Graph:
        return self.states[0].value.graph

    @property
    def roots(self) -> list[Node]:
        return [*(state.next for state in self.states), *self.results.values()]

    def recurrent(self) -> set[Node]:
        """The nodes that depend on state."""
        return dependents(walk(self.roots), lambda node: node.op == "state")

    def exchanges(self) -> bool:
        """Whether a next state depends on a product or a sum of state."""
        return any(map(is_collective, self.recurrent().intersection(walk(state.next for state in self.states))))

    def rewritten(self, rule: Rule, graph: Graph | None = None) -> Step:
        roots = [*(state.value for state in self.states), *self.roots, *([self.live] if self.live else [])]
        new = rewrite(roots, graph or self.graph, rule)
        return replace(
            self,
            states=tuple(State(new[state.value], new[state.next]) for state in self.states),
            results={key: new[node] for key, node in self.results.items()},
            live=self.live and new[self.live],
        )


@dataclass(frozen=True)
class Write:
    """A value that the loop stores at every step."""

    value: Node
    wide: bool


@dataclass(frozen=True, eq=False)
class Loop:
    """The part of a step that has to run in sequence."""

    reads: tuple[Node, ...]
    """Sequences and weights that are complete before the loop starts."""
    states: tuple[State, ...]
    body: tuple[Node, ...]
    writes: tuple[Write, ...]
    wide_reads: frozenset[Node]


@dataclass(frozen=True, eq=False)
class Program:
    """A step over a whole sequence: `before` runs on all steps at once, then the loop, then `after` on all steps."""

    before: tuple[Node, ...]
    loop: Loop
    after: tuple[Node, ...]
    results: dict[str, Node]
    wide: frozenset[str]

    @cached_property
    def inputs(self) -> dict[str, Node]:
        """The leaves that the caller has to supply, by key."""
        leaves = [node for node in (*self.before, *self.after) if node.op in ("sequence", "weight")]
        leaves.sort(key=lambda leaf: leaf.serial)
        return {leaf.attrs[0]: leaf for leaf in (*leaves, *(state.value for state in self.loop.states))}

    @cached_property
    def wide_values(self) -> set[Node]:
        """The inputs and the loop's writes that are float32 in a 16-bit model."""
        inputs = {node for key, node in self.inputs.items() if key in self.wide}
        return inputs | {write.value for write in self.loop.writes if write.wide}
