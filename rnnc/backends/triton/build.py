"""Compiling a kernel for a GPU that need not be present. The binary goes to Triton's cache."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource

from rnnc.backends.triton.cache import checked_cache
from rnnc.backends.triton.emit import Kernel
from rnnc.backends.triton.emit_bundle import BundleKernel
from rnnc.backends.triton.launcher import compiler_options, define
from rnnc.errors import BackendError
from rnnc.passes.plan import Device


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    ptx: str
    registers: int
    spilled_bytes: int
    shared_bytes: int

    def __str__(self) -> str:
        return (
            f"{len(self.cubin):,} bytes of machine code, {self.registers} registers, "
            f"{self.spilled_bytes} bytes spilled, {self.shared_bytes:,} bytes of shared memory"
        )


def build(kernel: Kernel | BundleKernel, device: Device) -> Binary:
    if triton.knobs.runtime.interpret:
        raise BackendError("Triton cannot build GPU binaries while TRITON_INTERPRET is set: unset it")
    # What Triton infers at run time, where pointers come from PyTorch's allocator, so that it finds this binary.
    aligned = {(n,): [["tt.divisibility", 16]] for n, type in enumerate(kernel.signature.values()) if "*" in type}
    constants = {name: True for name, type in kernel.signature.items() if type == "constexpr"}
    if constants and not triton.__version__.startswith("3.6."):
        aligned[(len(kernel.signature) - 1,)] = []
    source = (GluonASTSource if kernel.is_gluon else ASTSource)(define(kernel), kernel.signature, constants, aligned)
    options = compiler_options(kernel.options(together=True))
    with checked_cache():
        compiled = triton.compile(source, GPUTarget("cuda", device.capability, 32), options)
    with TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
    registers, stack = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0])
    return Binary(
        compiled.asm["cubin"], compiled.asm["ptx"], registers, stack, compiled.metadata.shared + kernel.spare_bytes
    )
