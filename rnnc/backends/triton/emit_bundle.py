"""A bundle as a Triton source file, and which calls are short enough for bundles. Imports no Triton."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from math import inf, prod

from rnnc.backends.source import indent, wrapped
from rnnc.backends.triton.emit_loop import PREAMBLE, TRITON_TYPES
from rnnc.ir.names import Names
from rnnc.passes.bundle_products import Block, Bundle, Job, bundle_products
from rnnc.passes.launch import Launch
from rnnc.passes.plan import KB, Arithmetic, ceil_div
from rnnc.passes.separate_heads import separate_heads
from rnnc.passes.sweep_rows import sweep_rows

TILES = {"product": (64, 64), "total": (1, 16), "copy": (32, 64)}
"""The rows and columns that a program makes."""
CHUNK_BYTES, CHUNK_ROWS = 128, 512
"""How much of a product's depth, and of a total's, is loaded at once."""
MOST_TERMS = 32
"""Each is a loop to compile."""
FEW_COPIES = 2
"""A bundle of no more blocks than this would only take the place of one `torch.cat`."""
MOST_BYTES, MOST_BYTES_EACH = 160 * KB * KB, 2 * KB * KB
"""What all programs may load, and what one may. Beyond that, cuBLAS's larger tiles and split sums gain more."""
LEAST_HEADED = 2 * KB * KB
"""Elements. A smaller block-diagonal matrix is left whole for cuBLAS, since its parts take more launches and passes."""

_HELPERS = ("add_product", "add_rows", "load_tile", "store_tile", "tile_at")
_RESERVED = (*_HELPERS, "triton", "tl", "batch", "rows", "tile", "down", "across", "value")


@dataclass(frozen=True, eq=False)
class BundleKernel:
    """It takes a bundle's operands and results. Unless it only copies, `batch` and `rows` (times steps) follow."""

    name: str
    source: str
    signature: dict[str, str]
    bundle: Bundle
    is_gluon = False
    spare_bytes = 0

    def options(self, together: bool) -> dict[str, int]:
        return {"num_warps": 4, "num_stages": 3}

    @property
    def programs(self) -> str:
        """An expression in `rows`."""
        jobs, height = self.bundle.jobs, TILES["product"][0]
        fixed, each = (sum(_tiles(job, 1) for job in jobs if (job.rows is None) == per_row) for per_row in (0, 1))
        return f"{fixed}" + f" + (rows + {height - 1}) // {height} * {each}" * (each > 0)


@dataclass(frozen=True)
class Bundled:
    launch: Launch
    """As the host sees it."""
    kernels: list[BundleKernel]
    most_rows: float
    """Times steps, in a call that takes this way."""


@lru_cache(maxsize=1024)
def bundled(launch: Launch, arithmetic: Arithmetic, frozen: bool = False) -> list[Bundled]:
    """The ways that gain. A call takes the first that has room for its rows, and else leaves all to PyTorch."""
    ways = []
    for sums in (False,) if arithmetic.ieee else (True, False):  # products need the tensor cores
        programs, bundles = bundle_products(
            (sweep_rows(launch)[0] if sums else for_cublas(launch)).programs, not frozen, sums
        )
        if most := _most_rows(bundles, arithmetic.bytes):
            kernels = [_emit(f"{launch.names[0]}_bundle", bundle, arithmetic) for bundle in bundles]
            ways.append(Bundled(replace(launch, programs=tuple(programs)), kernels, most))
            if most == inf:
                break
    return ways


@lru_cache(maxsize=1024)
def for_cublas(launch: Launch) -> Launch:
    return replace(
        launch, programs=tuple(separate_heads(program, LEAST_HEADED) for program in sweep_rows(launch)[0].programs)
    )


def _most_rows(bundles: list[Bundle], size: int) -> float:
    terms = [sum(len(job.terms) for job in bundle.jobs) for bundle in bundles]
    if not bundles or max(terms) > MOST_TERMS:
        return 0
    if all(bundle.only_copies for bundle in bundles):
        largest = max(prod(value.type.shape) for bundle in bundles for value in (*bundle.operands, *bundle.results))
        return inf if sum(terms) > FEW_COPIES * len(bundles) and size * largest <= MOST_BYTES else 0
    return min(bisect(range(1, MOST_BYTES), False, key=partial(_is_long, bundle, size)) for bundle in bundles)


def _tiles(job: Job, rows: int) -> int:
    height, width = TILES[job.kind]
    return ceil_div(job.rows or rows, height) * ceil_div(job.columns, width)


def _loaded(job: Job, rows: int) -> int:
    """At most, by one program."""
    depth = sum(rows if isinstance(term.depth, str) else term.depth for term in job.terms)
    return depth * (sum(TILES[job.kind]) if job.kind == "product" else prod(TILES[job.kind]))


def _is_long(bundle: Bundle, size: int, rows: int) -> bool:
    """Whole tensors count too, so that no offset in a short call passes 32 bits."""
    each = {job: size * _loaded(job, rows) for job in bundle.jobs}
    whole = [size * prod(v.type.shape) * (rows if v.type.per_row else 1) for v in (*bundle.operands, *bundle.results)]
    loaded = sum(count * _tiles(job, rows) for job, count in each.items())
    return max(each.values()) > MOST_BYTES_EACH or max(loaded, *whole) > MOST_BYTES


def _emit(hint: str, bundle: Bundle, arithmetic: Arithmetic) -> BundleKernel:
    names = Names(_RESERVED)
    name = names.fresh(hint)
    operands, results = ([names.fresh(v.name) for v in values] for values in (bundle.operands, bundle.results))
    types = ["*fp32" if v.wide else f"*{TRITON_TYPES[arithmetic.dtype]}" for v in (*bundle.operands, *bundle.results)]
    sizes = [] if bundle.only_copies else ["batch", "rows"]
    signature = dict(zip([*operands, *results], types, strict=True)) | dict.fromkeys(sizes, "i32")
    body = ["tile = tl.program_id(0)"]
    for job in sorted(bundle.jobs, key=lambda job: job.terms[0].depth != "rows"):  # sums over rows take longest
        count = _tiles(job, 1) if job.rows else f"tl.cdiv(rows, {TILES[job.kind][0]}) * {_tiles(job, 1)}"
        work = _tile(job, operands, [_matrix(block, results) for block in bundle.jobs[job]], arithmetic)
        body += [f"if (tile >= 0) & (tile < {count}):", *indent(work), f"tile -= {count}"]
    header = [*PREAMBLE, "", f"from rnnc.kernels.bundle import {', '.join(_HELPERS)}", "", ""]
    function = [
        f"@triton.jit(do_not_specialize={sizes})",
        *wrapped(f"def {name}(", signature, "):"),
        *indent(body[:-1]),
    ]
    return BundleKernel(name, "\n".join([*header, *function, ""]), signature, bundle)


def _matrix(block: Block, tensors: Sequence[str]) -> str:
    form: tuple[int, ...] = block.strides
    if block.diagonal:
        form += (*block.diagonal.start, *block.diagonal.head, block.head_shift)
    return f"{tensors[block.tensor]}{f' + {block.offset}' * (block.offset > 0)}, {form}"


def _tile(job: Job, operands: Sequence[str], targets: Sequence[str], arithmetic: Arithmetic) -> Iterator[str]:
    (height, width), place = TILES[job.kind], f"down, across, {job.rows or 'rows'}, {job.columns}"
    yield f"down, across = tile_at(tile, {job.columns}, {height}, {width})"
    if job.kind == "product":
        yield f"value = tl.zeros(({height}, {width}), tl.float32)"
    for blocks, depth in job.terms:
        matrices = ", ".join(_matrix(block, operands) for block in blocks)
        if job.kind == "product":
            form = f"{CHUNK_BYTES // arithmetic.bytes}, tl.{arithmetic.dtype}"
            yield f"value = add_product({matrices}, {place}, {depth}, value, {form})"
        elif job.kind == "total":
            yield f"value = add_rows({matrices}, across, {depth}, {job.columns}, {CHUNK_ROWS})"
        else:
            yield f"value = load_tile({matrices}, {place})"
    yield from (f"store_tile({target}, {place}, value)" for target in targets)
