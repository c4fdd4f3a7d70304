"""Lengths, masks and resets, as selects. Never as multiplications: padding may hold NaN.

    h' = cell(x, h)             start = select(reset, 0, h)
    y = h'              ->      h' = select(live, cell(x, start), start)
                                y = select(live, cell(x, start), 0)

With `guard`, the cell also sees zeros at padding. That changes no result, but its derivative then stops whatever
the cell makes of padding from flowing back into the input or the state.
"""

from rnnc.ir.graph import Node, Type, rewrite
from rnnc.ir.step import LIVE, OUTPUT, RESET, State, Step, history_key

_FLAG = Type((), per_row=True, boolean=True)


def mask_steps(step: Step, masked: bool, resets: bool, all_states: bool, guard: bool) -> Step:
    graph = step.graph
    live, reset = graph.leaf("sequence", LIVE, _FLAG), graph.leaf("sequence", RESET, _FLAG)

    def start(leaf: Node) -> Node:
        return reset.select(0, leaf).named(leaf.name) if resets and leaf.op == "state" else leaf

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node.op not in ("sequence", "state") or node.type.boolean:
            return None
        return live.select(start(node), 0) if masked and guard else start(node)

    new = rewrite(step.roots, graph, rule)
    output = new[step.results[OUTPUT]]
    states = [State(state.value, new[state.next]) for state in step.states]
    if masked:
        output = live.select(output, 0).named(OUTPUT)
        states = [State(s.value, live.select(s.next, start(s.value)).named(f"{s.value.name}_kept")) for s in states]
    history = {history_key(index): state.next for index, state in enumerate(states) if all_states}
    return Step(tuple(states), {OUTPUT: output, **history}, live if masked else None)
