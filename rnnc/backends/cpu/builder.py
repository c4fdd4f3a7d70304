"""Writing LLVM IR as Python expressions and loops."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from llvmlite import ir

from rnnc.backends.cpu.machine import Machine, Text

FLOAT, INDEX, POINTER, VOID = ir.FloatType(), ir.IntType(64), ir.PointerType(), ir.VoidType()
BYTE, INT = ir.IntType(8), ir.IntType(32)


@cache
def _vector(element: Any, lanes: tuple[float, ...]) -> Any:
    """Spelling out vector constants would take a third of the time to compile."""
    return ir.VectorType(element, len(lanes))([lane + 0.0 if element == FLOAT else lane for lane in lanes])


def _arithmetic(on_floats: str, on_integers: str, reflected: bool = False) -> Callable[[Value, Value | float], Value]:
    def method(self: Value, other: Value | float) -> Value:
        builder = self.code.builder
        operands = (self.lift(other), self.ir) if reflected else (self.ir, self.lift(other))
        if self.is_float:
            return Value(self.code, getattr(builder, on_floats)(*operands, flags=["contract"]))
        return Value(self.code, getattr(builder, on_integers)(*operands))

    return method


class Value:
    """An index, a flag, a pointer, or a vector of floats, integers or flags."""

    def __init__(self, code: Code, value: Any) -> None:
        self.code, self.ir = code, value
        self.is_float = getattr(value.type, "element", value.type) == FLOAT

    __add__, __radd__ = _arithmetic("fadd", "add"), _arithmetic("fadd", "add", reflected=True)
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", reflected=True)
    __mul__, __rmul__ = _arithmetic("fmul", "mul"), _arithmetic("fmul", "mul", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", reflected=True)
    __floordiv__, __rfloordiv__ = _arithmetic("", "udiv"), _arithmetic("", "udiv", reflected=True)
    __and__, __or__ = _arithmetic("", "and_"), _arithmetic("", "or_")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "ashr")

    def __neg__(self) -> Value:
        return Value(self.code, self.code.builder.fneg(self.ir))

    def __lt__(self, other: Value | float) -> Value:
        return self.compare("<", other)

    def __gt__(self, other: Value | float) -> Value:
        return self.compare(">", other)

    def compare(self, relation: str, other: Value | float) -> Value:
        compare = self.code.builder.fcmp_ordered if self.is_float else self.code.builder.icmp_signed
        return Value(self.code, compare(relation, self.ir, self.lift(other)))

    def lift(self, other: Value | float) -> Any:
        """`other` with this value's type."""
        if isinstance(other, Value):
            return other.ir
        if not isinstance(self.ir.type, ir.VectorType):
            return self.ir.type(other)
        return _vector(self.ir.type.element, (other,) * self.ir.type.count)

    def select(self, if_true: Value | float, if_false: Value | float) -> Value:
        like = next((v for v in (if_true, if_false) if isinstance(v, Value)), self.code.index(0))
        return Value(self.code, self.code.builder.select(self.ir, like.lift(if_true), like.lift(if_false)))

    def at_most(self, limit: Value | float) -> Value:
        """One instruction, in the order that passes this value on if it is NaN."""
        return (self > limit).select(limit, self)

    def at_least(self, limit: Value | float) -> Value:
        return (self < limit).select(limit, self)

    def cast(self, how: str, element: Any) -> Value:
        is_vector = isinstance(self.ir.type, ir.VectorType)
        to = ir.VectorType(element, self.ir.type.count) if is_vector else element
        return Value(self.code, getattr(self.code.builder, how)(self.ir, to))

    def named(self, name: str) -> Value:
        if name and isinstance(self.ir, ir.Instruction):
            self.ir.name = name
        return self

    def at(self, offset: Value | int, element: Any = FLOAT) -> Value:
        """This pointer, moved on by `offset` elements."""
        return Value(self.code, self.code.builder.gep(self.ir, [self.code.index(offset).ir], source_etype=element))


Masks = Callable[[Value], Value | None]
"""Makes the mask for a number of lanes."""


class Module:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.ir = machine, ir.Module("rnnc")
        self.routines: dict[str, Text] = {}

    def text(self) -> Text:
        return Text(str(self.ir), tuple(self.routines.items()))


@cache
def _routine(machine: Machine, name: str, types: tuple[Any, ...], body: Callable[..., None], *options: int) -> Text:
    code = Code(Module(machine), name, types)
    body(code, *options)
    code.finish()
    return code.module.text()


class Code:
    """One function of a module."""

    def __init__(self, module: Module, name: str, parameters: Sequence[Any], result: Any = VOID) -> None:
        self.module, self.machine, self.lanes = module, module.machine, module.machine.lanes
        self.function = ir.Function(module.ir, ir.FunctionType(result, parameters), name)
        self.function.attributes.add("nounwind")
        self.function.attributes.alignstack = 64  # or spilled vectors straddle cache lines
        self.builder = ir.IRBuilder(self.function.append_basic_block("entry"))
        self.parameters = [Value(self, parameter) for parameter in self.function.args]

    def index(self, value: Value | int) -> Value:
        return value if isinstance(value, Value) else Value(self, INDEX(value))

    def vector(self, value: float) -> Value:
        return Value(self, _vector(FLOAT, (value,) * self.lanes))

    def splat(self, scalar: Value) -> Value:
        empty = ir.VectorType(scalar.ir.type, self.lanes)(ir.Undefined)
        first = Value(self, self.builder.insert_element(empty, scalar.ir, INT(0)))
        return self.shuffle(first, first, [0] * self.lanes)

    def shuffle(self, a: Value, b: Value, lanes: Sequence[int]) -> Value:
        return Value(self, self.builder.shuffle_vector(a.ir, b.ir, _vector(INT, tuple(lanes))))

    def first_lanes(self, count: Value | int) -> Value:
        """A mask. `count` may lie outside 0 to `lanes`."""
        numbers = Value(self, _vector(INT, tuple(range(self.lanes))))
        if isinstance(count, int):
            return numbers < count
        return numbers < self.splat(count.at_most(self.lanes).at_least(0).cast("trunc", INT))

    def masking(self, count: Value, whole: int, body: Callable[[Masks], None]) -> None:
        """Call `body(first_lanes)`. Where masks are slow, a second copy runs without them if `count >= whole`."""
        if self.machine.has_free_masks:
            return body(self.first_lanes)
        with self.builder.if_else(count.compare(">=", whole).ir) as (enough, fewer):
            with enough:
                body(lambda _: None)
            with fewer:
                body(self.first_lanes)

    def call(self, name: str, result: Any, *arguments: Value) -> Value:
        type = ir.FunctionType(result, [argument.ir.type for argument in arguments])
        function = self.module.ir.globals.get(name) or ir.Function(self.module.ir, type, name)
        return Value(self, self.builder.call(function, [argument.ir for argument in arguments]))

    def call_routine(self, body: Callable[..., None], options: Sequence[int], *arguments: Value | int) -> None:
        """Call the function that `body(code, *options)` writes. All modules share it, so it is compiled only once."""
        name, values = ".".join([body.__name__.strip("_"), *map(str, options)]), [*map(self.index, arguments)]
        self.module.routines[name] = _routine(self.machine, name, tuple(v.ir.type for v in values), body, *options)
        self.call(name, VOID, *values)

    def intrinsic(self, name: str, *arguments: Value) -> Value:
        type = arguments[0].ir.type
        return self.call(f"llvm.{name}.v{type.count}f32", type, *arguments)

    def read(self, pointer: Value, type: Any) -> Value:
        return Value(self, self.builder.load(pointer.ir, typ=type, align=1))

    def write(self, value: Value, pointer: Value) -> None:
        self.builder.store(value.ir, pointer.ir, align=1)

    def load(self, pointer: Value, mask: Value | None = None, element: Any = FLOAT) -> Value:
        """A vector. Lanes outside `mask` are zero, and their memory is not touched."""
        type = ir.VectorType(element, self.lanes)
        if mask is None:
            return self.read(pointer, type)
        name = f"llvm.masked.load.v{self.lanes}{element.intrinsic_name}.p0"
        return self.call(
            name, type, pointer, Value(self, INT(1)), mask, Value(self, _vector(element, (0,) * self.lanes))
        )

    def store(self, value: Value, pointer: Value, mask: Value | None = None) -> None:
        if mask is None:
            self.write(value, pointer)
        else:
            self.call(f"llvm.masked.store.v{self.lanes}f32.p0", VOID, value, pointer, Value(self, INT(1)), mask)

    def prefetch(self, pointer: Value, for_writing: bool) -> None:
        self.call("llvm.prefetch.p0", VOID, pointer, *(Value(self, INT(n)) for n in (int(for_writing), 3, 1)))

    def add_lanes(self, value: Value) -> Value:
        """The sum, in every lane."""
        for shift in range(self.lanes.bit_length() - 1):
            value = value + self.shuffle(value, value, [lane ^ (1 << shift) for lane in range(self.lanes)])
        return value

    def fold(
        self,
        name: str,
        start: Value | int,
        stop: Value | int,
        step: Value | int,
        carried: Sequence[Value],
        body: Callable[[Value, list[Value]], Sequence[Value]],
    ) -> list[Value]:
        """`for i in range(start, stop, step): carried = body(i, carried)`"""
        builder, first = self.builder, [self.index(start), *carried]
        if all(isinstance(self.index(n).ir, ir.Constant) for n in (start, stop, step)):
            turns = range(*(self.index(n).ir.constant for n in (start, stop, step)))
            if len(turns) <= 1:
                return list(body(first[0], list(carried)) if turns else carried)
        entry, top, end = (
            builder.block,
            builder.append_basic_block(f"{name}.body"),
            builder.append_basic_block(f"{name}.end"),
        )
        builder.cbranch((first[0] < stop).ir, top, end)
        builder.position_at_end(top)
        current = [Value(self, builder.phi(value.ir.type)) for value in first]
        following = [*body(current[0].named(name), current[1:])]
        following.insert(0, current[0] + step)
        latch = builder.block
        builder.cbranch((following[0] < stop).ir, top, end)
        builder.position_at_end(end)
        final = [Value(self, builder.phi(value.ir.type)) for value in first]
        for inside, after, initial, later in zip(current, final, first, following, strict=True):
            for phi in (inside.ir, after.ir):
                phi.add_incoming(initial.ir, entry)
                phi.add_incoming(later.ir, latch)
        return final[1:]

    def each(
        self, name: str, start: Value | int, stop: Value | int, step: Value | int, body: Callable[[Value], None]
    ) -> None:
        def without_carry(index: Value, _: list[Value]) -> list[Value]:
            body(index)
            return []

        self.fold(name, start, stop, step, [], without_carry)

    def choose(self, condition: Value, make: Callable[[], list[Value]], otherwise: list[Value]) -> list[Value]:
        """`make() if condition else otherwise`"""
        skipping = self.builder.block
        with self.when(condition):
            made, making = make(), self.builder.block
        chosen = [Value(self, self.builder.phi(value.ir.type)) for value in made]
        for phi, new, old in zip(chosen, made, otherwise, strict=True):
            phi.ir.add_incoming(new.ir, making)
            phi.ir.add_incoming(old.ir, skipping)
        return chosen

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.ir):
            yield

    def finish(self, result: int | None = None) -> None:
        self.builder.ret_void() if result is None else self.builder.ret(INDEX(result))


def ceil_div(a: Value, b: Value | int) -> Value:
    return (a + b - 1) // b


class Arguments:
    """The 64-bit words that a native function is called with."""

    def __init__(self, code: Code, names: Sequence[object]) -> None:
        self._code, self._positions = code, {name: position for position, name in enumerate(names)}

    def address(self, name: object) -> Value:
        return self._code.parameters[0].at(self._positions[name], INDEX)

    def number(self, name: object) -> Value:
        return self._code.read(self.address(name), INDEX)

    def pointer(self, name: object) -> Value:
        return self._code.read(self.address(name), POINTER)


@contextmanager
def allocation(code: Code, floats: Value) -> Iterator[Value]:
    """Memory that starts a cache line, for the length of the block. The function returns 1 if there is none."""
    memory = code.call("malloc", POINTER, floats * 4 + 64)
    address = memory.cast("ptrtoint", INDEX)
    with code.when(address.compare("==", 0)):
        code.finish(1)
    yield memory.at((0 - address) & 63, BYTE)
    code.call("free", VOID, memory)


def run_team(code: Code, worker: Code, threads: Value, pool: bool, *words: Value) -> None:
    """Call `worker(arguments, thread, threads, *words)` on each thread. OpenMP may grant fewer than were asked for."""
    arguments, name = code.parameters[0], worker.function.name
    if not pool:
        code.call(name, VOID, arguments, code.index(0), code.index(1), *words)
        return
    member = Code(code.module, f"{name}.member", [POINTER])
    handed = [member.read(member.parameters[0].at(n, INDEX), POINTER) for n in range(1 + len(words))]
    place = [member.call(f"omp_get_{what}", INT).cast("sext", INDEX) for what in ("thread_num", "num_threads")]
    member.call(name, VOID, handed[0], *place, *handed[1:])
    member.finish()
    with code.builder.if_else((threads > 1).ir) as (together, alone):
        with together:
            with code.builder.goto_entry_block():
                parcel = Value(code, code.builder.alloca(INDEX, 1 + len(words)))
            parcel = parcel.cast("ptrtoint", INDEX).cast("inttoptr", POINTER)
            for position, word in enumerate((arguments, *words)):
                code.write(word, parcel.at(position, INDEX))
            code.call(
                "GOMP_parallel",
                VOID,
                Value(code, member.function),
                parcel,
                threads.cast("trunc", INT),
                Value(code, INT(0)),
            )
        with alone:
            code.call(name, VOID, arguments, code.index(0), code.index(1), *words)


def barrier(code: Code, threads: Value, pool: bool) -> None:
    """A lone thread must not call OpenMP's barrier: it could belong to a team that the caller is in."""
    if pool:
        with code.when(threads > 1):
            code.call("GOMP_barrier", VOID)
