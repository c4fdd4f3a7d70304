"""Products that read their weights where they lie, for calls that use each weight too seldom to pay for packing."""

from functools import partial
from itertools import product as pairs

from rnnc.backends.cpu.builder import Arguments, Code, Masks, Value
from rnnc.backends.cpu.emit_products import Job
from rnnc.backends.cpu.layout import Product
from rnnc.backends.cpu.tiles import BAND, accumulate, each_tile

_VECTORS = 4


def emit_unpacked_product(code: Code, product: Product, words: Arguments, job: Job) -> None:
    code.each("head", 0, product.heads, 1, partial(_head, code, product, words, job))


def _head(code: Code, product: Product, words: Arguments, job: Job, head: Value) -> None:
    first = head * product.head_width
    job = job._replace(start=job.start.at_least(first), stop=job.stop.at_most(first + product.head_width))
    for operand, sources in enumerate(product.sources):
        for gate, source in enumerate(sources):
            own = job._replace(
                operands=job.operands.at(head * product.depth + operand * product.pitch),
                results=job.results.at(gate * product.padded),
            )
            matrix = words.pointer(source.matrix).at(head * source.head_step + source.offset)
            multiply_unpacked(code, source.transposed, own, matrix, source.stride, product.depth, int(operand > 0))


def multiply_unpacked(code: Code, transposed: bool, job: Job, *arguments: Value | int) -> None:
    """The arguments: the matrix, its stride, the depth, and whether to add. Results are stored as whole vectors."""
    code.call_routine(_along_lines if transposed else _across_lines, [], *job, *arguments)


def _across_lines(code: Code) -> None:
    """Each value of the operand scales one line. With `adds`, the results hold another operand's share."""
    job, (matrix, stride, depth, adds) = Job(*code.parameters[:-4]), code.parameters[-4:]
    units = range(0, _VECTORS * code.lanes, code.lanes)

    def block(k: Value, first: Value, first_lanes: Masks) -> None:
        masks = [first_lanes(job.stop - first - unit) for unit in units]
        # Results are stored whole, so that no lane is left holding a slow subnormal.
        exists = [first_lanes((first + unit < job.stop).select(code.lanes, 0)) for unit in units]

        def weights(line: Value, v: int) -> Value:
            return code.load(matrix.at(k * stride + first).at(line * stride).at(units[v]), masks[v])

        def tile(top: Value, height: int) -> None:
            rows = job.rows(top, height)
            places = [(result.at(first).at(units[v]), exists[v]) for (_, result), v in pairs(rows, range(_VECTORS))]
            zeros = [code.vector(0)] * len(places)
            sums = code.choose(k + adds > 0, lambda: [code.load(*place) for place in places], zeros)
            sums = accumulate(code, sums, [operand.at(k) for operand, _ in rows], weights, (depth - k).at_most(BAND))
            for value, place in zip(sums, places, strict=True):
                code.store(value, *place)

        each_tile(code, job.count, code.machine.tile_rows(_VECTORS), tile)

    def panel(k: Value, first: Value) -> None:
        code.masking(job.stop - first, units.stop, partial(block, k, first))

    code.each("band", 0, depth, BAND, lambda k: code.each("unit", job.start, job.stop, units.stop, partial(panel, k)))


def _along_lines(code: Code) -> None:
    """For a transposed matrix: each unit is the dot product of the operand with one line."""
    job, (matrix, stride, depth, adds) = Job(*code.parameters[:-4]), code.parameters[-4:]
    together = min(8, code.lanes)

    def dots(operand: Value, first: Value) -> list[Value]:
        lines = [matrix.at((first + n).at_most(job.stop - 1) * stride) for n in range(together)]

        def add(k: Value, sums: list[Value], mask: Value | None = None) -> list[Value]:
            values, weights = code.load(operand.at(k), mask), [code.load(line.at(k), mask) for line in lines]
            return [code.intrinsic("fma", values, *pair) for pair in zip(weights, sums, strict=True)]

        whole = depth & -code.lanes
        sums = code.fold("k", 0, whole, code.lanes, [code.vector(0)] * together, add)
        return code.fold("tail", whole, depth, code.lanes, sums, partial(add, mask=code.first_lanes(depth - whole)))

    def vector(first: Value, row: Value) -> None:
        ((operand, result),) = job.rows(row, 1)
        sums = [total for n in range(0, code.lanes, together) for total in dots(operand, first + n)]
        while len(sums) > 1:  # add neighbouring lanes, which makes two vectors one
            even, odd = (range(start, 2 * code.lanes, 2) for start in (0, 1))
            neighbours = zip(sums[::2], sums[1::2], strict=True)
            sums = [code.shuffle(a, b, even) + code.shuffle(a, b, odd) for a, b in neighbours]
        code.store(sums[0] + code.load(result.at(first), code.splat(adds > 0)), result.at(first))

    code.each("unit", job.start, job.stop, code.lanes, lambda n: code.each("row", 0, job.count, 1, partial(vector, n)))
