"""How a thread of a Gluon loop stores and loads what others wait for: by polling on the data, with no counter.

PEERS says where: 0 is global memory, 1 is the program's own shared memory, and more is that of a cluster of this size.
In a program's own memory a block barrier does the waiting. Elsewhere a word itself shows whether it has arrived:

- A pair of 16-bit values is all ones until it is written, and has to be wiped before its next use.
- A float32 gives up its last bit to a `tag`, which changes each time that its place is used again.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rnnc.kernels.gluon_tiles import run_of


@gluon.constexpr_function
def _vector(first: int, count: int) -> tuple[str, str]:
    """The type and the operand of an access to `count` words."""
    names = ", ".join(f"${first + n}" for n in range(count))
    return (f"v{count}.b32", f"{{{names}}}") if count > 1 else ("b32", names)


@gluon.constexpr_function
def _space(peers: int) -> str:
    return "shared" if peers == 1 else "relaxed.cluster.shared" if peers else "relaxed.gpu.global"


@gluon.constexpr_function
def _poll_ptx(
    tiles: int, masked: int, count: int, run: int, dtype: Any, delay: int, peers: int, waits: bool, resumes: bool
) -> tuple[str, str]:
    """Load `count` values of each tile, `run` at a time, until all have arrived. Seconds without is a trap.

    A poll that comes too early costs a whole round trip and slows the stores it waits for, hence `delay` cycles first.
    Operands: addresses, masks, tags and, if it `resumes`, what a first try loaded.
    """
    per_word = 32 // dtype.primitive_bitwidth
    words, is_tagged = tiles * count // per_word, per_word == 1
    tag = words + (tiles + masked) * count
    pause = "mov.u32 tries, %clock; PAUSE: mov.u32 top, %clock; sub.u32 top, top, tries;"
    pause += f" setp.lt.u32 test, top, {delay}; @test bra.uni PAUSE;"
    lines = ["{ .reg .pred missing, waiting, test; .reg .u32 top, tries, other;"]
    lines += [f"mov.u32 ${word}, {f'${tag + count + word}' if resumes else 0};" for word in range(words)]
    lines.append(pause if delay else "")
    lines.append(f"mov.u32 tries, 0; mov.pred missing, {0 if resumes else -1}; AGAIN: mov.u32 top, 0;")
    tests = []
    for word in range(0, words, run // per_word):
        type, targets = _vector(word, run // per_word)
        wanted, guard, address = "", "@missing", words + word * per_word
        if word * per_word >= (tiles - masked) * count:
            wanted = f"setp.ne.u32 test, ${address + masked * count}, 0;"
            guard = f"{wanted} and.pred test, test, missing; @test"
        lines.append(f"{guard} ld.{_space(peers)}.{type} {targets}, [${address}];")
        for n in range(word, word + run // per_word):
            differs = f"xor.b32 other, ${n}, ${tag}; {wanted} {'@test' * bool(wanted)} or.b32 top, top, other;"
            tests.append(differs if is_tagged else f"max.u32 top, top, ${n};")
    if waits:
        lines.append(f"add.u32 tries, tries, 1; setp.gt.u32 test, tries, {10**8 if peers else 10**7}; @test trap;")
        lines += [*tests, "and.b32 top, top, 1;" * is_tagged, f"setp.eq.u32 missing, top, {1 if is_tagged else -1};"]
        # A warp that may part loses its uniform registers.
        lines.append("vote.sync.any.pred waiting, missing, -1; @waiting bra.uni AGAIN;")
    registers = ["=r"] * words + ["l"] * (tiles * count) + ["r"] * ((masked + 1) * count + resumes * words)
    return "\n".join([*lines, "}"]), ",".join(registers)


@gluon.constexpr_function
def _raw_types(dtype: Any, count: int) -> tuple[Any, ...]:
    """LLVM aborts on float32 in an integer register."""
    return (gl.int32 if dtype == gl.float32 else dtype,) * count


@gluon.jit
def poll(
    tiles: gl.tuple,
    masks: gl.tuple,
    tried: gl.tuple,
    tag: gl.tensor,
    COUNT: gl.constexpr,
    RUN: gl.constexpr,
    PEERS: gl.constexpr,
    DELAY: gl.constexpr = 0,
    WAITS: gl.constexpr = True,
) -> gl.tuple:
    """Wait for this thread's COUNT values in each of these tiles of pointers, all at once.

    The last few tiles may have `masks`, outside of which they give 0. Tags stay on: TF32 ignores that bit.
    Unless it WAITS, it only starts a first try, which a later call takes as `tried`.
    """
    DTYPE: gl.constexpr = tiles[0].dtype.element_ty
    RAW: gl.constexpr = _raw_types(DTYPE, len(tiles))
    PTX: gl.constexpr = _poll_ptx(
        len(tiles), len(masks), COUNT, RUN, DTYPE, DELAY, PEERS, WAITS and PEERS != 1, len(tried) > 0
    )
    operands = [tile.to(gl.int64) for tile in tiles] + [mask.to(gl.int32) for mask in masks]
    operands += (tag,)
    operands += [value.to(RAW[0], bitcast=True) for value in tried]
    values = gl.inline_asm_elementwise(PTX[0], PTX[1], operands, RAW, False, COUNT)
    return [value.to(DTYPE, bitcast=True) for value in values]


@gluon.jit
def untagged(value: gl.tensor) -> gl.tensor:
    return (value.to(gl.int32, bitcast=True) & -2).to(gl.float32, bitcast=True)


@gluon.jit
def chunks_of(
    rows: gl.tensor, k: gl.tensor, CHUNKS: gl.constexpr, SIZE: gl.constexpr, PRESENT: gl.constexpr, LAST: gl.constexpr
) -> gl.tuple:
    """Tiles and masks for a product's operand, which ends at PRESENT. The first is at `k`, and starts by LAST."""
    tiles, masks = (), ()
    for n in gl.static_range(CHUNKS):
        tiles += (rows + k + n * SIZE,)
        if LAST + (n + 1) * SIZE > PRESENT:
            masks += (k + n * SIZE < PRESENT,)
    return tiles, masks


@gluon.constexpr_function
def _send_ptx(run: int, dtype: Any, peers: int) -> tuple[str, str]:
    """Operands: `run` values, their addresses, whether each is wanted, and their tags."""
    words = run * dtype.primitive_bitwidth // 32
    lines = [f"{{ .reg .pred wanted; setp.ne.u32 wanted, ${2 * words + run}, 0;"]
    for n in range(words):
        if dtype == gl.float32:
            lines.append(f"and.b32 ${n}, ${words + n}, -2; or.b32 ${n}, ${n}, ${2 * (words + run)};")
        else:
            lines.append(f"min.u32 ${n}, ${words + n}, 0xfffeffff;")  # a NaN, but not all ones
    type, sources = _vector(0, words)
    lines.append(f"@wanted st.relaxed.{'cluster' if peers else 'gpu.global'}.{type} [${2 * words}], {sources}; }}")
    return "\n".join(lines), ",".join(["=r"] * words + ["r"] * words + ["l"] * run + ["r"] * (2 * run))


@gluon.jit
def send(
    addresses: gl.tensor, value: gl.tensor, wanted: gl.tensor, tag: gl.tensor, RUN: gl.constexpr, PEERS: gl.constexpr
) -> None:
    """To another program. In a cluster the addresses are generic ones."""
    PTX: gl.constexpr = _send_ptx(RUN, value.dtype, PEERS)
    raw = value.to(gl.int32, bitcast=True) if value.dtype == gl.float32 else value
    gl.inline_asm_elementwise(PTX[0], PTX[1], [raw, addresses, gl.cast(wanted, gl.int32), tag], raw.dtype, False, RUN)


@gluon.jit
def to_peer(peer: gl.tensor) -> gl.tensor:
    """What turns a place in this program's shared memory into the generic address of that place in a peer's."""
    PTX: gl.constexpr = (
        "{ .reg .u64 own, place; mov.u64 own, global_smem; cvta.shared.u64 place, own;"
        " mapa.u64 place, place, $1; sub.u64 $0, place, own; }"
    )
    return gl.inline_asm_elementwise(PTX, "=l,r", [peer], gl.int64, True, 1)


@gluon.constexpr_function
def _keep_ptx(run: int, dtype: Any) -> tuple[str, str]:
    if not (words := run * dtype.primitive_bitwidth // 32):
        return "st.shared.b16 [$2], $1;", "=h,h,l"
    type, sources = _vector(words, words)
    return f"st.shared.{type} [${2 * words}], {sources};", ",".join(["=r"] * words + ["r"] * words + ["l"] * run)


@gluon.jit
def keep(pointers: gl.tensor, value: gl.tensor) -> None:
    """Put a [rows, units] tile in the program's own memory."""
    RUN: gl.constexpr = run_of(pointers.type.layout, pointers.shape[1], value.dtype)
    PTX: gl.constexpr = _keep_ptx(RUN, value.dtype)
    raw = value.to(gl.int32 if value.dtype == gl.float32 else gl.int16, bitcast=True)
    gl.inline_asm_elementwise(PTX[0], PTX[1], [raw, pointers.to(gl.int64)], raw.dtype, False, RUN)


@gluon.jit
def wipe(start: gl.tensor, size: gl.tensor, MOST: gl.constexpr, PEERS: gl.constexpr) -> None:
    """Fill `size` bytes with ones."""
    THREADS: gl.constexpr = 32 * gl.num_warps()
    offsets = 16 * gl.arange(0, THREADS, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    for done in gl.static_range(0, MOST, 16 * THREADS):
        operands = [(start + (offsets + done)).to(gl.int64), (offsets + done < size).to(gl.int32)]
        gl.inline_asm_elementwise(_wipe_ptx(PEERS), "=r,l,r", operands, gl.int32, False, 1)


@gluon.constexpr_function
def _wipe_ptx(peers: int) -> str:
    store = f"st.{_space(peers)}.v4.b32 [$1], {{$0, $0, $0, $0}};"
    return f"{{ .reg .pred wanted; setp.ne.u32 wanted, $2, 0; mov.u32 $0, -1; @wanted {store} }}"
