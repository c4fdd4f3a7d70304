"""Move products out of the time loop, so that each runs once over all steps.

A product that does not depend on state goes before the loop, and one that no state depends on goes after it.

    h' = tanh(x @ W + h @ U)            from_x = x @ W
    y = h' @ V                  ->      loop { h' = tanh(from_x + h @ U);  write h' }
                                        y = h' @ V

Pointwise work stays in the loop even where it could leave: there it costs no launch and no pass over memory.
So do the sums of norms, if they can share exchanges that the loop has anyway.
"""

from collections.abc import Iterable
from dataclasses import replace
from math import inf

from rnnc.ir.graph import Node, Rule, dependents, rewrite, spans, walk
from rnnc.ir.ops import SUMS, is_collective, is_row_sum
from rnnc.ir.step import Loop, Program, Step, Write
from rnnc.passes.split_gates import Unplannable, split_gates


def hoist(step: Step, stays: frozenset[str] = frozenset()) -> Program:
    """The ops in `stays` leave only where they work on weights."""
    program = _hoist(step, stays)
    if step.exchanges() and any(map(is_row_sum, (*program.before, *program.after))):
        return min(_hoist(step, stays | SUMS), program, key=_waiting)
    return program


def _waiting(program: Program) -> tuple[float, int]:
    """How often in a step units wait for each other, and then how many do."""
    try:
        loop = split_gates(program.loop)
    except Unplannable:
        return inf, 0
    return len(loop.phases), -max(loop.by_heads)


def _hoist(step: Step, stays: frozenset[str]) -> Program:
    nodes, recurrent = walk(step.roots), step.recurrent()
    nexts = [state.next for state in step.states]
    feeding = set(walk(nexts))

    def can_leave(node: Node) -> bool:
        return is_collective(node) and not (node.op in stays and node.type.per_row)

    later = dependents(nodes, lambda node: node in recurrent and can_leave(node) and node not in feeding)

    def is_read(node: Node) -> bool:
        is_whole = node.op in ("sequence", "weight") or can_leave(node) or node.type.is_matrix
        return is_whole and node not in recurrent

    # What follows pointwise from values that the loop holds anyway is made there too, even if no state needs it.
    held = set(walk(recurrent - later, is_read))
    hoisted = set(walk(filter(is_read, held)))
    for node in nodes:
        if node not in later and not is_read(node) and any(arg in held and _is_data(arg) for arg in node.args):
            held.add(node)

    def in_loop(node: Node) -> bool:
        is_made_there = node in held and _is_data(node) and node not in hoisted and node.op != "slice"
        return node not in later and (node in recurrent or (is_made_there and not is_read(node)))

    wide = {step.results[key] for key in step.wide & step.results.keys()}
    # A norm's sums, and the squares in them, soon overflow float16.
    wide |= {node.args[0] for node in later if node.op in SUMS}.difference(step.results.values())
    needed = [node for node in walk(step.results.values(), in_loop) if in_loop(node)]
    views = _views([node for node in needed if node not in wide])
    written = [node for node in needed if node not in views]

    inside = walk([*nexts, *written], is_read)
    reads = [node for node in inside if is_read(node)]
    body = [node for node in inside if not is_read(node) and node.op != "state"]
    for read in reads:
        read.named("weights" if read.type.is_matrix else "")

    new = rewrite(
        step.results.values(),
        step.graph,
        lambda node, args: views.get(node, node) if in_loop(node) else None,
        in_loop,
    )
    results = {key: new[node] for key, node in step.results.items()}
    writes = tuple(Write(node, node in wide) for node in written)
    wide_reads = frozenset(node for node in reads if node.op == "sequence" and node.attrs[0] in step.wide)
    wide_reads |= frozenset(filter(is_row_sum, reads))
    return around(Loop(tuple(reads), step.states, tuple(body), writes, wide_reads), results, step.wide)


def _is_data(node: Node) -> bool:
    return node.type.per_row and not node.type.boolean


def around(loop: Loop, results: dict[str, Node], wide: frozenset[str]) -> Program:
    """The loop, with all that has to be computed before and after it."""
    before = walk(loop.reads)
    ready = {*before, *(write.value for write in loop.writes)}
    after = [node for node in walk(results.values(), ready.__contains__) if node not in ready]
    return Program(tuple(before), loop, tuple(after), results, wide)


def rewired(program: Program, reads: Iterable[Node], results: dict[str, Node]) -> Program:
    """For the host, with other ways to the same reads and results. It takes the same inputs, needed or not."""
    new = around(replace(program.loop, reads=tuple(reads)), results, program.wide)
    unread = [node for node in program.inputs.values() if node.op != "state" and node not in new.before]
    return replace(new, before=(*unread, *new.before))


def rewritten_around(program: Program, rule: Rule) -> Program:
    """For the host, with `rule` applied to what comes before and after the loop."""
    loop = program.loop
    outside = {*program.before, *program.after}
    new = rewrite(
        [*loop.reads, *program.results.values()],
        loop.states[0].value.graph,
        lambda node, args: rule(node, args) if node in outside else node,
        lambda node: node not in outside,
    )
    return rewired(program, map(new.__getitem__, loop.reads), {key: new[n] for key, n in program.results.items()})


def _views(values: list[Node]) -> dict[Node, Node]:
    """The values that need no store of their own, because they are some columns of another one."""
    views: dict[Node, Node] = {}
    homes: dict[Node, tuple[Node, int, int]] = {}
    for value in sorted(values, key=lambda value: -value.type.width):
        parts = value.parts()
        home, index, start = homes.get(parts[0], (None, 0, 0))
        if home and home.parts()[index : index + len(parts)] == parts:
            views[value] = home.view(start, start + value.type.width)
            continue
        for index, (part, start, _) in enumerate(spans(parts)):
            homes.setdefault(part, (value, index, start))
    return views
