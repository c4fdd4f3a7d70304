"""What PTX instructions do to one warp. `options` are the words after an instruction's name, and end with its types."""

import operator

import numpy as np

LANES = np.arange(32)
TYPES = {
    f"{kind}{bits}": np.dtype(f"{code}{bits // 8}") for kind, code in ("bu", "uu", "si") for bits in (8, 16, 32, 64)
}
TYPES |= {
    "pred": np.dtype(bool),
    "f32": np.dtype("f4"),
    "f16": np.dtype("f2"),
    "bf16": np.dtype("u2"),
    "tf32": np.dtype("u4"),
}
TF32_BITS = 0xFFFFE000
_GROUP, _PAIR = LANES // 4, LANES % 4


def _pointwise(function):
    def run(warp, options, target, *sources):
        warp.set(target, function(*(warp.get(source, options[-1]) for source in sources)))

    return run


def _widened(value, type):
    """As float32. A TF32 operand loses its low bits."""
    if type in ("bf16", "tf32"):
        return (value.astype("u4") << 16 if type == "bf16" else value & TF32_BITS).view("f4")
    return value.astype("f4") if type == "f16" else value


def _narrowed(value, type):
    if type in ("bf16", "tf32"):
        bits, cut = value.view("u4"), 16 if type == "bf16" else 13
        rounded = np.where(np.isnan(value), 0x7FFFFFFF, bits + ((1 << cut - 1) - 1) + (bits >> cut & 1)) >> cut
        return rounded.astype("u2") if type == "bf16" else rounded << cut
    return value.astype(TYPES[type])


def _joined(parts):
    return np.stack(parts, 1).view(f"u{parts[0].itemsize * len(parts)}")[:, 0]


def _cvt(warp, options, target, *sources):
    to, type = options[-2:]
    values = [_widened(warp.get(source, type), type) for source in reversed(sources)]
    values = [{"rni": np.rint, "rzi": np.trunc}.get(options[0], np.asarray)(value) for value in values]
    values = [np.nan_to_num(value.clip(0, 1)) if "sat" in options else value for value in values]
    values = [_narrowed(value, to.removesuffix("x2")) for value in values]
    warp.set(target, _joined(values) if len(values) > 1 else values[0])


def _mov(warp, options, target, source):
    type = options[-1]
    if isinstance(target, list):
        parts = warp.get(source, type).copy().view(f"u{TYPES[type].itemsize // len(target)}").reshape(32, -1)
        for name, part in zip(target, parts.T, strict=True):
            warp.set(name, part)
    elif isinstance(source, list):
        warp.set(target, _joined([warp.get(part, f"b{int(type[1:]) // len(source)}") for part in source]))
    else:
        warp.set(target, warp.get(source, type))


def _multiply(warp, options, target, a, b, c=0):
    type = options[-1]
    wide = f"{type[0]}{2 * int(type[1:])}" if options[0] in ("wide", "hi") else type
    value = warp.get(a, type).astype(TYPES.get(wide, object)) * warp.get(b, type)
    if options[0] == "hi":
        value, wide = (value >> int(type[1:])).astype(TYPES[type]), type
    warp.set(target, value if c == 0 else value + warp.get(c, wide))


def _shift(function):
    def run(warp, options, target, value, count):
        value = warp.get(value, options[-1])
        warp.set(target, function(value, warp.get(count, "u32").astype(value.dtype)))

    return run


def _bfe(warp, options, target, source, start, size):
    value = warp.get(source, options[-1])
    warp.set(target, value << 8 * value.itemsize - start - size >> 8 * value.itemsize - size)


def _prmt(warp, options, target, a, b, choice):
    source, nibbles = _joined([warp.get(a, "b32"), warp.get(b, "b32")]), warp.get(choice, "b32")
    picked = [(source >> 8 * (nibbles >> n & 7)).astype("i1") for n in range(0, 16, 4)]
    warp.set(target, _joined([np.where(nibbles >> 4 * n & 8, byte >> 7, byte) for n, byte in enumerate(picked)]))


def _setp(warp, options, target, a, b, also=None):
    a, b, relation = warp.get(a, options[-1]), warp.get(b, options[-1]), options[0]
    unordered = (a != a) | (b != b)
    value = {"nan": unordered, "num": ~unordered}.get(relation)
    if value is None:
        value = np.where(unordered, relation.endswith("u"), getattr(operator, relation[:2])(a, b))
    warp.set(target, value if also is None else getattr(np, f"logical_{options[1]}")(value, warp.get(also, "pred")))


def _selp(warp, options, target, a, b, condition):
    warp.set(target, np.where(warp.get(condition, "pred"), warp.get(a, options[-1]), warp.get(b, options[-1])))


def _extreme(with_nan, without):
    return lambda warp, options, *operands: _pointwise(with_nan if "NaN" in options else without)(
        warp, options, *operands
    )


def _space(options):
    return "shared" if "shared" in options else "cluster" if "cluster" in options else "global"


def _mapa(warp, options, target, address, rank):
    address, size = warp.get(address, "u64"), len(warp.program.shared)
    assert (address < size).all()
    warp.set(target, address + warp.get(rank, "u32") * size)


def _ld(warp, options, targets, address):
    targets, dtype = targets if isinstance(targets, list) else [targets], TYPES[options[-1]]
    if "param" in options:
        return warp.set(targets[0], warp.get([*warp.grid.words, 0, 0][int(address[0].split("_")[-1])], options[-1]))
    if ("relaxed" in options or "acquire" in options) and warp.signals_seen is None:  # the first load of a try counts
        warp.signals_seen = warp.grid.signals
    memory, places = warp.locate(_space(options), address, dtype.itemsize * len(targets))
    values = np.zeros((32, len(targets)), dtype)
    values[warp.active] = memory[places].view(dtype)
    for target, value in zip(targets, values.T, strict=True):
        warp.set(target, value)


def _st(warp, options, address, sources):
    values = np.stack([warp.get(s, options[-1]) for s in (sources if isinstance(sources, list) else [sources])], 1)
    memory, places = warp.locate(_space(options), address, values[0].nbytes)
    stored, space = values[warp.active].view("u1"), _space(options)
    if "relaxed" in options and (stored == 255).all():  # a wipe is the store that does harm by being late
        warp.wipes[space].append((memory, places))
        return
    memory[places] = stored
    warp.grid.signals += "relaxed" in options or "release" in options
    if space == "shared":
        warp.program.unfenced[places], warp.program.stored_after[places] = warp.number + 1, warp.barriers


def _fence(warp, options):
    if "proxy" in options:
        warp.program.unfenced[warp.program.unfenced == warp.number + 1] = 0
        warp.fenced_after = warp.barriers  # the reader's own fence will do, once a barrier has shown it the store
    else:
        warp.finish_wipes("global")


def _atom(warp, options, target, address, value):
    assert "add" in options and warp.active.sum() == 1
    _ld(warp, options, target, address)
    warp.set("sum", warp.get(target, "u32") + warp.get(value, "u32"))
    _st(warp, options, address, "sum")


def _cp(warp, options, *operands):
    if "global" in options:
        target, source, size, count = (*operands, operands[2])[:4]
        reading = warp.active & (warp.get(count, "u32") > 0)
        memory, places = warp.locate("global", source, size, reading)
        values = np.zeros((32, size), "u1")
        values[reading] = memory[places]
        memory, places = warp.locate("shared", target, size)
        memory[places] = values[warp.active]


def _shfl(warp, options, target, source, lane, *_):
    lane = warp.get(lane, "s32")
    lanes = {"bfly": LANES ^ lane, "idx": lane % 32, "up": np.where(lane > LANES, LANES, LANES - lane)}[options[1]]
    warp.set(target, warp.get(source, "b32")[lanes])


def _vote(warp, options, target, source, _):
    assert "any" in options
    warp.set(target, np.full(32, warp.get(source, "pred").any()))


def _transposed(options, matrices):
    matrices = matrices.view("u2").reshape(-1, 8, 8)
    return np.ascontiguousarray(matrices.swapaxes(1, 2) if "trans" in options else matrices)


def _ldmatrix(warp, options, targets, address):
    memory, places = warp.locate("shared", address, 16, 8 * len(targets) > LANES)
    for target, matrix in zip(targets, _transposed(options, memory[places]), strict=True):
        warp.set(target, matrix.view("u4").flatten())


def _stmatrix(warp, options, address, sources):
    memory, places = warp.locate("shared", address, 16, 8 * len(sources) > LANES)
    memory[places] = _transposed(options, np.stack([warp.get(s, "b32") for s in sources])).view("u1").reshape(-1, 16)
    warp.program.unfenced[places] = warp.number + 1


def _fragments(warp, registers, type):
    """Each register as 8 lines, of which four lanes hold 16 bytes."""
    return [_widened(warp.get(name, "b32").copy().view(TYPES[type]), type).reshape(8, -1) for name in registers]


def _left(warp, registers, type):
    a = _fragments(warp, registers, type)
    return np.hstack([np.vstack(a[n : n + 2]) for n in range(0, len(a), 2)])


def _add_product(warp, targets, product, earlier):
    """Registers go through the tile's 16 rows and then through its columns, eight at a time."""
    sums = [product[_GROUP + 8 * (n // 2 % 2), 8 * (n // 4) + 2 * _PAIR + n % 2] for n in range(len(targets))]
    sums = [value + warp.get(name, "f32") for value, name in zip(sums, earlier, strict=True)]
    for target, value in zip(targets, sums, strict=True):
        warp.set(target, value)


def _mma(warp, options, targets, a, b, c):
    type = options[-2]
    _add_product(warp, targets, _left(warp, a, type) @ np.hstack(_fragments(warp, b, type)).T, c)


def _described(warp, descriptor, lines, type, transposed):
    """[lines, k] from a swizzled tile in shared memory."""
    bits, size = int(warp.get(descriptor, "b64")[0]), TYPES[type].itemsize
    start, leading, stride = ((bits >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    width, line, k = [16, 128, 64, 32][bits >> 62], lines[:, None], np.arange(32 // size)
    if transposed:
        leading, stride = (leading, stride) if width > 16 else (stride, leading)
        at = start + line * size // width * leading + line * size % width + k % 8 * width + k // 8 * stride
    else:
        at = start + line // 8 * stride + line % 8 * width + k * size % width + k * size // width * leading
    at = at ^ (at >> 7 & width // 16 - 1) << 4
    unfenced = warp.program.unfenced[at] * (warp.program.stored_after[at] >= warp.fenced_after)
    assert not unfenced.any(), "wgmma reads a store that no proxy fence has followed"
    warp.reading.append((at, warp.program.shared[at]))
    return _widened(warp.program.shared.view(TYPES[type])[at // size], type)


def _wgmma(warp, options, *operands):
    if options[0] == "mma_async":
        (targets, a, b, adds, _, _, *flips), type = operands, options[-1]
        flip_a, flip_b = [0, 0, *flips][-2:]
        rows = warp.number % 4 * 16 + np.arange(16)
        left = _left(warp, a, type) if isinstance(a, list) else _described(warp, a, rows, type, flip_a)
        product = left @ _described(warp, b, np.arange(2 * len(targets)), type, flip_b).T
        _add_product(warp, targets, product, targets if warp.get(adds, "pred")[0] else [0] * len(targets))
    elif options[0] == "wait_group":
        assert all((warp.program.shared[at] == read).all() for at, read in warp.reading), "a store overtook wgmma"
        warp.reading.clear()


def _trap(*_):
    raise AssertionError("the kernel trapped")


def _divide(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


_SEMANTICS = {
    **{name: _pointwise(getattr(operator, name)) for name in ("add", "sub", "neg", "abs", "xor")},
    **{name: _pointwise(getattr(np, f"bitwise_{name}")) for name in ("and", "or", "not")},
    **{function.__name__[1:]: function for function in (_cvt, _mov, _bfe, _prmt, _setp, _selp, _trap, _mapa, _vote)},
    **{
        function.__name__[1:]: function
        for function in (_ld, _st, _fence, _atom, _cp, _shfl, _ldmatrix, _stmatrix, _mma, _wgmma)
    },
    "red": lambda warp, options, *operands: _atom(warp, options, "before", *operands),
    **dict.fromkeys(["mul", "mad"], _multiply),
    **dict.fromkeys(["bar", "prefetch"], lambda *_: None),
    "cvta": _pointwise(np.copy),
    "fma": _pointwise(lambda a, b, c: (a.astype("f8") * b + c).astype("f4")),
    "div": _pointwise(_divide),
    "rem": _pointwise(np.fmod),
    "max": _extreme(np.maximum, np.fmax),
    "min": _extreme(np.minimum, np.fmin),
    "shl": _shift(operator.lshift),
    "shr": _shift(operator.rshift),
    "copysign": _pointwise(lambda sign, value: np.copysign(value, sign)),
    "ex2": _pointwise(np.exp2),
    "lg2": _pointwise(np.log2),
    "sqrt": _pointwise(np.sqrt),
    "rcp": _pointwise(np.reciprocal),
    "tanh": _pointwise(lambda x: _widened(_narrowed(np.tanh(x), "tf32"), "tf32")),  # as far off as tanh.approx may be
}


def execute(warp, name, options, operands):
    """Arithmetic on 16-bit floats, or on pairs of them, goes through float32."""
    type, pairs, _ = options[-1].partition("x2") if options else ("", "", "")
    if pairs and type in ("s16", "u16"):
        halves = [warp.get(source, "b32").copy().view(TYPES[type]) for source in operands[1:]]
        return warp.set(operands[0], {"add": np.add, "min": np.minimum, "max": np.maximum}[name](*halves).view("u4"))
    if type not in ("f16", "bf16") or name in ("cvt", "wgmma"):
        return _SEMANTICS[name](warp, options, *operands)
    target, *sources = operands
    names, results = [f"source {n}" for n in range(len(sources))], []
    for half in range(2 if pairs else 1):
        for temporary, source in zip(names, sources, strict=True):
            bits = (warp.get(source, "b32") >> 16 * half).astype("u2")
            warp.set(temporary, _widened(bits.view(TYPES[type]), type))
        _SEMANTICS[name](warp, [*options[:-1], "f32"], target.split("|")[half] if name == "setp" else "result", *names)
        results.append(_narrowed(warp.get("result", "f32"), type))
    return None if name == "setp" else warp.set(target, _joined(results))
