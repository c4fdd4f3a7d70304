"""The Python that lays out a kernel's tensors and launches it. A generic loop would take as long as a short kernel."""

from collections.abc import Iterator, Sequence
from itertools import count

from rnnc.backends.source import indent, tuple_of
from rnnc.backends.triton.emit import Kernel
from rnnc.backends.triton.layout import Layout
from rnnc.backends.triton.layout_gluon import GluonLayout

_HEADER = """\
from torch import float32, uint8
from rnnc.backends.runner import kept
from rnnc.backends.triton.operands import aligned, in_place, pack
"""


def launch_source(kernel: Kernel, time_axis: int) -> str:
    """`bind(launch, layouts, tiles, rings)` gives `loops(like, packed, *reads and states) -> writes and final states`.

    `launch` takes the kernel's arguments up to the length. `rings` counts the tiles that each loop has scratch for.
    """
    numbers = count()
    parameters, body, arguments, results = ([] for _ in range(4))
    for index, layout in enumerate(kernel.layouts):
        source = layout.loop.source
        reads, initial, writes, final = (
            [f"v{next(numbers)}" for _ in group]
            for group in (source.reads, source.states, source.writes, source.states)
        )
        for name, write in zip(writes, source.writes, strict=True):
            body.append(f"{name} = empty((first, second, {write.value.type.width}){', dtype=float32' * write.wide})")
        for name, state in zip(final, source.states, strict=True):
            body.append(f"{name} = empty((batch, {state.value.type.width}))")
        arguments += [*(f"aligned({reads[n]})" for n in layout.vectors), *_matrices(layout, index, reads)]
        # An absent state is a flag and any pointer, which needs neither a fill nor another compilation.
        arguments += [
            f"{end} if {start} is None else aligned({start})" for start, end in zip(initial, final, strict=True)
        ]
        arguments += [*writes, *final, *(f"0 if {start} is None else 1" for start in initial)]
        if layout.takes_scratch:
            fill = 255 if layout.plan.in_registers else 0
            arguments.append(f"like.new_full((rings[{index}] * {layout.tile_bytes},), {fill}, dtype=uint8)")
        arguments.append(f"tiles[{index}]")
        parameters += [*reads, *initial]
        results += [*writes, *final]
    batch, length = ("first", "second") if time_axis else ("second", "first")
    loops = [
        "(first, second, *_), empty = like.shape, like.new_empty",
        f"batch = {batch}",
        *body,
        "launch(",
        *indent(f"{argument}," for argument in (*arguments, "batch", length)),
        ")",
        f"return {tuple_of(results)}",
    ]
    bind = [f"def loops(like, packed, {', '.join(parameters)}):", *indent(loops), "return loops"]
    return "\n".join([_HEADER, "def bind(launch, layouts, tiles, rings):", *indent(bind)])


def _matrices(layout: Layout, index: int, reads: Sequence[str]) -> Iterator[str]:
    for number, node in enumerate(layout.products):
        matrix, key = reads[node.attrs[0].read], f"layouts[{index}], {number}"
        if isinstance(layout, GluonLayout):
            yield f"in_place({matrix}, {layout.strides(node)})"
        else:
            yield f"kept(packed, ({key}), pack, {matrix}, {key})"
