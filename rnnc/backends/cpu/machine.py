"""The processor to generate code for, and turning LLVM IR into functions that run on it."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import llvmlite.binding as llvm

_OPENMP = ("GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads")
_lock = threading.Lock()


@dataclass(frozen=True)
class Machine:
    name: str
    triple: str
    cpu: str
    features: str
    lanes: int
    """Floats in a vector."""
    registers: int

    @property
    def has_free_masks(self) -> bool:
        """Otherwise a mask takes a vector register and slows a store many times over, or is a branch for each lane."""
        return self.name == "AVX-512"

    def tile_rows(self, vectors: int) -> int:
        """The most rows whose sums fit in registers, beside one side's operands and one operand of the other side."""
        return max(rows for rows in range(1, 9) if rows * vectors + min(rows, vectors) < self.registers)

    def target(self) -> Any:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        return llvm.Target.from_triple(self.triple).create_target_machine(
            cpu=self.cpu, features=self.features, jit=True
        )


def machine_for(triple: str, cpu: str, features: str) -> Machine | None:
    """None if the processor has no vector FMA."""
    enabled = set(features.split(","))
    if triple.startswith(("aarch64", "arm64")):
        return Machine("NEON", triple, cpu, features, 4, 32)
    if {"+avx512f", "+avx512vl", "+avx512bw"} <= enabled:
        return Machine("AVX-512", triple, cpu, features, 16, 32)
    return Machine("AVX2", triple, cpu, features, 8, 16) if {"+avx2", "+fma"} <= enabled else None


@cache
def host() -> Machine | None:
    return machine_for(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


@cache
def has_thread_pool() -> bool:
    """Whether torch's OpenMP runtime can be called. A second pool would fight torch's for the cores."""
    import torch

    try:
        library = ctypes.CDLL(torch._C.__file__)
        addresses = [ctypes.cast(library[name], ctypes.c_void_p).value for name in _OPENMP]
    except (OSError, AttributeError):
        return False
    for name, address in zip(_OPENMP, addresses, strict=True):
        llvm.add_symbol(name, address)
    return True


Native = Callable[[bytes], int]
"""Takes its arguments as packed 64-bit integers. Returns 0, or 1 if it could not get its scratch memory."""


class Text(NamedTuple):
    """A module's IR, and by name the routines that it calls."""

    own: str
    routines: tuple[tuple[str, Text], ...]

    def modules(self) -> list[str]:
        return [self.own, *(text for _, routine in self.routines for text in routine.modules())]


_compiler = cache(Machine.target)


@cache
def _engine(text: Text, machine: Machine) -> Any:
    """Owns the machine code. The IR is written in its final shape, so no optimisation pass is run."""
    for name, address in [(name, _engine(own, machine).get_function_address(name)) for name, own in text.routines]:
        llvm.add_symbol(name, address)
    # An engine that compiled for itself would keep its IR and its compiler, which take a megabyte.
    with llvm.create_context() as context, llvm.parse_assembly(text.own, context) as module:
        module.verify()
        code = _compiler(machine).emit_object(module)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine.target())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


def compile_function(text: Text, machine: Machine, name: str) -> Native:
    with _lock:
        return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(_engine(text, machine).get_function_address(name))
