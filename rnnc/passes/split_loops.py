"""Give the states that only feed products a loop of their own, so that those products can leave the main one.

A token shift or a causal convolution is written with states, but no product of them comes back to them.

    last' = x                                   loop { last' = x;  write [x, last] }
    c' = f * c + [x, last] @ W          ->      loop { c' = f * c + x @ W }, whose x is what the first one wrote

Each loop is a scan with some of the cell's states and weights. What passes between them has the model's dtype, so it
is only what a 16-bit model rounds anyway: the input, and the operands and results of products.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from rnnc.ir.graph import Graph, Node, Type, concat, rewrite, spans, walk
from rnnc.ir.network import Cell, Group, Layer, Network, Scan
from rnnc.ir.step import INPUT, OUTPUT, State, Step, state_key, weight_key

LEAST_WEIGHTS = 2**16
"""Fewer fit in one GPU program's registers or in a core's cache, where they cost less than another loop."""
MOST_LOOPS = 4
"""For one cell. Each split copies the rest of it, so a long chain of states would take quadratic time."""


class _Part(NamedTuple):
    cell: Cell
    states: tuple[int, ...]
    """The positions of its states among those of the cell as written."""


def split_loops(network: Network, as_written: bool = False) -> tuple[Network, dict[Scan, list[int]]]:
    """The network as it runs, and for each of its scans, which leaves of the model's state it has."""
    new: dict[Layer, Layer] = {network.input: network.input}
    layers: list[Layer] = []
    states: dict[Scan, list[int]] = {}
    parts_of, start = cache(partial(_parts, most=1 if as_written else MOST_LOOPS)), 0
    for layer in network.layers:
        sources = tuple(new[source] for source in layer.sources)
        if isinstance(layer, Scan):
            for cell, positions in parts_of(layer.cell):
                layers.append(scan := Scan(sources, cell.output_width, layer.path, cell.weights, cell, layer.backward))
                sources, states[scan] = (scan,), [start + position for position in positions]
            start += len(layer.cell.step.states)
        else:
            layers.append(replace(layer, sources=sources))
        new[layer] = layers[-1]
    return replace(network, layers=tuple(layers), outputs=tuple(new[layer] for layer in network.outputs)), states


def _parts(cell: Cell, most: int) -> list[_Part]:
    parts = [_Part(cell, tuple(range(len(cell.step.states))))]
    while len(parts) < most and (halves := _split(parts[-1])):
        parts[-1:] = halves
    if len(parts) == 1:
        return parts
    calls = (f"{cell.call}, loop {n + 1} of {len(parts)}" for n in range(len(parts)))
    return [_Part(replace(part.cell, call=call), part.states) for part, call in zip(parts, calls, strict=True)]


def _split(whole: _Part) -> tuple[_Part, _Part] | None:
    cell, step = whole.cell, whole.cell.step
    nodes, recurrent, nexts = walk(step.roots), step.recurrent(), {state.value: state.next for state in step.states}
    needs = {node: [nexts[node]] if node.op == "state" else node.args for node in nodes}
    users = defaultdict(list)
    for node in nodes:
        for needed in needs[node]:
            users[needed].append(node)

    products = [node for node in nodes if node.op == "matmul" and node in recurrent]
    early = recurrent - _reach(products, users)
    operands = {product: early.intersection(product.args[0].parts()) for product in products}
    moved = (part.type.width * node.type.width for node in walk(nexts.values()) for part in operands.get(node, ()))
    if sum(moved) < LEAST_WEIGHTS:
        return None
    passed = set().union(*operands.values())
    first = _reach(passed, needs)
    passed |= {cell.input, *(node for node in first if node.op == "matmul" and node.type.per_row)}
    second = walk([step.results[OUTPUT], *(nexts[value] for value in nexts if value not in first)], passed.__contains__)
    has_noise = any(node.op == "noisy" for node in first)
    if has_noise or any(node.op == "state" and node in first and node not in passed for node in second):
        return None
    between = [node for node in second if node in passed]
    return (
        _part(whole, [value for value in nexts if value in first], [cell.input], between, noisy=False),
        _part(whole, [value for value in nexts if value not in first], between, [step.results[OUTPUT]], noisy=True),
    )


def _reach(starts: Iterable[Node], edges: Mapping[Node, Sequence[Node]]) -> set[Node]:
    found, pending = set(), list(starts)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += edges[node]
    return found


def _part(whole: _Part, states: list[Node], inputs: list[Node], outputs: list[Node], noisy: bool) -> _Part:
    """A cell with these states, whose input and output are these values joined."""
    cell, graph = whole.cell, Graph()
    own = {n: state for n, state in enumerate(cell.step.states) if state.value in states}
    roots = [*outputs, *(state.next for state in own.values())]
    keys = {node.attrs[0] for node in walk(roots, inputs.__contains__) if node.op == "weight"}
    weights = [n for n in range(len(cell.weights)) if weight_key(n) in keys]
    renamed = {weight_key(old): weight_key(n) for n, old in enumerate(weights)}
    x = graph.leaf("sequence", INPUT, Type((sum(node.type.width for node in inputs),), per_row=True))
    leaves = {node: x.slice(start, stop) for node, start, stop in spans(inputs)}
    for n, value in enumerate(states):
        leaves[value] = graph.leaf("state", state_key(n), value.type, value.name)

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node in leaves:
            return leaves[node]
        if node.op == "weight":
            return graph.leaf("weight", renamed[node.attrs[0]], node.type, node.name)
        return concat(args) if len(node.parts()) > 1 else None

    new = rewrite(roots, graph, rule, leaves.__contains__)
    step = Step(
        tuple(State(leaves[state.value], new[state.next]) for state in own.values()),
        {OUTPUT: concat(new[node] for node in outputs)},
    )
    made = replace(
        cell,
        input=x,
        step=step,
        state=Group(tuple(value.type.width for value in states)),
        weights=tuple(cell.weights[n] for n in weights),
        noises=cell.noises if noisy else (),
    )
    return _Part(made, tuple(whole.states[n] for n in own))
