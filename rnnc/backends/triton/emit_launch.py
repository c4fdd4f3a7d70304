"""The Python that lays out a kernel's tensors and launches it. A generic loop would take as long as a short kernel."""

from collections.abc import Iterator, Sequence
from itertools import count

from rnnc.backends.source import indent, tuple_of, wrapped
from rnnc.backends.triton.emit import Kernel
from rnnc.backends.triton.emit_bundle import BundleKernel
from rnnc.backends.triton.layout import Layout
from rnnc.backends.triton.layout_gluon import GluonLayout

_HEADER = """\
from torch import bfloat16, float16, float32, uint8
from rnnc.backends.runner import kept
from rnnc.backends.torch.support import cast
from rnnc.backends.triton.operands import aligned, in_place, pack
"""


def launch_source(kernel: Kernel, time_axis: int) -> str:
    """`bind(launch, empty, layouts, tiles, rings)` gives `loops(like, packed, *reads and states)`.

    That returns the writes and the final states. `launch` takes the kernel's arguments up to the length.
    `rings` counts the tiles that each loop has scratch for. A sweep needs neither those nor `tiles`.
    """
    numbers = count()
    parameters, body, arguments, results = ([] for _ in range(4))
    for index, layout in enumerate(kernel.layouts):
        source, dtype = layout.loop.source, layout.arithmetic.dtype
        reads, initial, writes, final = (
            [f"v{next(numbers)}" for _ in group]
            for group in (source.reads, source.states, source.writes, source.states)
        )
        for name, write in zip(writes, source.writes, strict=True):
            own = "float32" if write.wide else dtype
            body.append(f"{name} = {_empty('first', 'second', write.value.type.width, dtype=own)}")
        for name, state in zip(final, source.states, strict=True):
            body.append(f"{name} = {_empty('batch', state.value.type.width, dtype=dtype)}")
        arguments += [*(f"aligned({reads[n]})" for n in layout.vectors), *_matrices(layout, index, reads)]
        # An absent state is a flag and any pointer, which needs neither a fill nor another compilation.
        arguments += [
            f"{end} if {start} is None else aligned({start})" for start, end in zip(initial, final, strict=True)
        ]
        arguments += [*writes, *final, *(f"0 if {start} is None else 1" for start in initial)]
        if layout.takes_scratch:
            fill = 255 if layout.plan.in_registers else 0
            arguments.append(
                f"like.new_full((rings[{index}] * {layout.plan.heads * layout.tile_bytes},), {fill}, dtype=uint8)"
            )
        arguments.append(f"tiles[{index}]" if source.states else f"-(-batch // {layout.plan.rows})")
        parameters += [*reads, *initial]
        results += [*writes, *final]
    batch, length = ("first", "second") if time_axis else ("second", "first")
    if not kernel.states:
        batch, length = "first * second", "1"
    loops = [
        "first, second, *_ = like.shape",
        f"batch = {batch}",
        *body,
        "launch(",
        *indent(f"{argument}," for argument in (*arguments, "batch", length)),
        ")",
        f"return {tuple_of(results)}",
    ]
    bind = [f"def loops(like, packed, {', '.join(parameters)}):", *indent(loops), "return loops"]
    return "\n".join([_HEADER, "def bind(launch, empty, layouts, tiles, rings):", *indent(bind)])


def bundle_source(kernel: BundleKernel, dtype: str, time_axis: int) -> str:
    """`bind(launch, empty)` gives `bundle(like, *operands) -> results`. `launch` is a Launcher."""
    operands = {f"v{n}": "float32" if value.wide else dtype for n, value in enumerate(kernel.bundle.operands)}
    results = [f"result{n}" for n in range(len(kernel.bundle.results))]
    body = ["first, second, *_ = like.shape", "rows = first * second"]
    for name, (_, type, wide) in zip(results, kernel.bundle.results, strict=True):
        shape = *("first", "second") * type.per_row, *(type.shape or (1,))
        body.append(f"{name} = {_empty(*shape, dtype='float32' if wide else dtype)}")
    given = (f"aligned(cast({name}, {own}))" for name, own in operands.items())
    sizes = [] if kernel.bundle.only_copies else ["first" if time_axis else "second", "rows"]
    arguments = [kernel.programs, *given, *results, *sizes]
    body += [*wrapped("launch(", arguments, ")"), f"return {tuple_of(results)}"]
    bind = [f"def bundle(like, {', '.join(operands)}):", *indent(body), "return bundle"]
    return "\n".join([_HEADER, "def bind(launch, empty):", *indent(bind)])


def _empty(*shape: int | str, dtype: str) -> str:
    sizes = [str(size) for size in shape]
    strides = (" * ".join(sizes[axis + 1 :]) or "1" for axis in range(len(sizes)))
    return f"empty(({tuple_of(sizes)}), ({tuple_of(strides)}), {dtype})"


def _matrices(layout: Layout, index: int, reads: Sequence[str]) -> Iterator[str]:
    for number, node in enumerate(layout.products):
        matrix, key = reads[node.attrs[0].read], f"layouts[{index}], {number}"
        if isinstance(layout, GluonLayout):
            yield f"in_place({matrix}, {layout.strides(node)})"
        else:
            yield f"kept(packed, ({key}), pack, {matrix}, {key})"
