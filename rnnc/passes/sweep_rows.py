"""Fuse the pointwise work and norms around a loop into sweeps: loops without state, which take all steps at once.

    u = (x - mean(x)) / sqrt(variance(x) + e) * g               u = sweep(x, g)
    from_x = u @ W                                      ->      from_x = u @ W

A sweep makes what is needed between one round of products and the next. It starts from the products' results, so a
value that two sweeps share is computed in both, and never rounded to be stored.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from rnnc.ir.graph import Graph, Node, Type, rewrite, walk
from rnnc.ir.ops import is_pointwise, is_row_sum
from rnnc.ir.step import Loop, Program, Write
from rnnc.passes.hoist import around, rewired
from rnnc.passes.launch import Launch
from rnnc.passes.split_gates import Unplannable, split_gates

LEAST_OPS = 2
"""One takes PyTorch one pass too, and needs no compiling."""
WIDEST_SUM = 8192
"""A GPU program keeps whole rows in its registers."""
_VIEWS = ("spread", "slice", "concat")


@lru_cache(maxsize=1024)
def sweep_rows(launch: Launch) -> tuple[Launch, list[Launch]]:
    """For the host, whose `sweep` ops index the list. Each of those takes its loop's reads and gives its writes."""
    sweeps: list[Program] = []
    programs = tuple(_Sweeper(program, sweeps).program() for program in launch.programs)
    names = (f"{launch.names[0]}_sweep",)
    return replace(launch, programs=programs), [Launch(names, (sweep,), (False,), False) for sweep in sweeps]


class _Sweeper:
    def __init__(self, program: Program, sweeps: list[Program]) -> None:
        self.source, self.sweeps = program, sweeps
        self.written = {write.value for write in program.loop.writes}.difference(program.before)
        self.items: dict[Write, Node] = {}

    def program(self) -> Program:
        source = self.source
        results = {key: Write(node, key in source.wide) for key, node in source.results.items()}
        reads = [Write(read, read in source.loop.wide_reads) for read in source.loop.reads]
        for writes in self._rounds([*reads, *results.values()]):
            self._sweep(writes)
        if not self.items:
            return source
        return rewired(source, map(self._made, reads), {key: self._made(write) for key, write in results.items()})

    def _made(self, wanted: Write) -> Node:
        return self.items.get(wanted) or self._rebuilt(wanted.value)

    def _is_read(self, node: Node) -> bool:
        is_work = is_pointwise(node) or is_row_sum(node) or node.op in (*_VIEWS, "constant")
        return node in self.written or node.type.is_matrix or not is_work

    def _is_computed(self, node: Node) -> bool:
        return node.type.per_row and not self._is_read(node) and node.op not in _VIEWS

    def _stored(self, wanted: Write) -> Iterator[Write]:
        """What sweeps have to store for it. A cut or join of anything else is left to the host, which may need none."""
        node = wanted.value
        if not node.type.per_row or self._is_read(node):
            return
        if self._is_computed(node) or (node.op == "concat" and all(map(self._is_computed, node.args))):
            yield wanted
        else:
            for part in node.args:
                yield from self._stored(Write(part, False))

    def _rounds(self, roots: list[Write]) -> list[list[Write]]:
        """What has to be stored, by the count of products that come before it. The loop counts as many."""
        nodes = walk((root.value for root in roots), self.written.__contains__)
        depth: dict[Node, int] = {}
        for node in nodes:
            args = () if node in self.written else node.args
            own = len(nodes) if node in self.written else self._is_read(node) and node.type.per_row and bool(args)
            depth[node] = own + max((depth[arg] for arg in args), default=0)
        consumers = [node for node in nodes if self._is_read(node) and node not in self.written]
        wanted = [*roots, *(Write(arg, False) for node in consumers for arg in node.args)]
        rounds = defaultdict(list)
        for write in dict.fromkeys(write for root in wanted for write in self._stored(root)):
            rounds[depth[write.value]].append(write)
        return [rounds[level] for level in sorted(rounds)]

    def _sweep(self, writes: list[Write]) -> None:
        nodes = walk((write.value for write in writes), self._is_read)
        if sum(map(self._is_computed, nodes)) < LEAST_OPS:
            return
        reads = [node for node in nodes if self._is_read(node)]
        if sweep := self._alone(nodes, reads, writes):
            graph, operands = writes[0].value.graph, [*map(self._rebuilt, reads)]
            made = graph.node("sweep", operands, Type((), per_row=True), (len(self.sweeps),)).named("swept")
            self.sweeps.append(sweep)
            for number, write in enumerate(writes):
                self.items[write] = graph.node("item", (made,), write.value.type, (number,))

    def _alone(self, nodes: list[Node], reads: list[Node], writes: list[Write]) -> Program | None:
        """As a program of its own, if kernels can run it."""
        graph, keys = Graph(), {node: str(number) for number, node in enumerate(reads)}

        def rule(node: Node, args: list[Node]) -> Node | None:
            kind = "sequence" if node.type.per_row else "weight"
            return graph.leaf(kind, keys[node], node.type, node.name or "value") if node in keys else None

        new = rewrite(nodes, graph, rule, keys.__contains__)
        loop = Loop(
            tuple(new[node] for node in reads),
            (),
            tuple(new[node] for node in nodes if node not in keys),
            tuple(Write(new[write.value], write.wide) for write in writes),
            frozenset(new[node] for node in reads if node in self.source.wide_values),
        )
        try:
            gates = split_gates(loop)
        except Unplannable:
            return None
        if not gates.widths or (gates.has_sums and gates.widths[0] > WIDEST_SUM):
            return None
        return around(loop, {str(number): write.value for number, write in enumerate(loop.writes)}, frozenset())

    def _rebuilt(self, root: Node) -> Node:
        """From the sweeps so far."""
        swept = {write.value: item for write, item in self.items.items() if not write.wide}

        def stops(node: Node) -> bool:
            return node in swept or node in self.written

        new = rewrite([root], root.graph, lambda node, args: swept.get(node, node) if stops(node) else None, stops)
        return new[root]
