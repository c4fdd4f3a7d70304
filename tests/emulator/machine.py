"""Warps, their memory, and the order that they run in."""

import random
from types import SimpleNamespace

import numpy as np
import torch

from emulator.instructions import LANES, TYPES, execute

_rng = random.Random(0)
_WHOLE_WARP = ("bar", "shfl", "vote", "mma", "wgmma", "ldmatrix", "stmatrix")


def run_grid(kernel, programs, arguments):
    tensors = [a for a in arguments if isinstance(a, torch.Tensor)]
    assert all(tensor.is_contiguous() or tensor.t().is_contiguous() for tensor in tensors)
    memory = [(t.data_ptr(), t.detach().as_strided([t.numel()], [1]).view(torch.uint8).numpy()) for t in tensors]
    words = [a.data_ptr() if isinstance(a, torch.Tensor) else a for a in arguments]
    grid, running = SimpleNamespace(memory=memory, words=words, progress=0, signals=0), []
    for number in range(programs):
        if number % kernel.peers == 0:
            size = (kernel.peers, kernel.shared)
            cluster = SimpleNamespace(shared=np.full(size, 254, np.uint8), arrivals=0)
        shared = cluster.shared[number % kernel.peers]
        program = SimpleNamespace(number=number, shared=shared, cluster=cluster, warps=kernel.num_warps, arrivals=0)
        program.unfenced = np.zeros(kernel.shared, np.uint8)  # for each byte, the warp that has yet to fence it, from 1
        program.stored_after = np.zeros(kernel.shared, int)  # and how many barriers came before the store
        running.append([Warp(grid, program, n).run(kernel.code()) for n in range(kernel.num_warps)])
    with np.errstate(all="ignore"):
        while running:
            # Each program in turn gets as far ahead as it can. It may wait only in a cluster or a cooperative launch.
            before, present = grid.progress, running if kernel.launch_cooperative_grid else running[-kernel.peers :]
            for warps in _rng.sample(present, len(present)):
                own = None
                while own != grid.progress:
                    own = grid.progress
                    warps[:] = [warp for warp in _rng.sample(warps, len(warps)) if next(warp, "ended") != "ended"]
            while running and not any(running[-kernel.peers :]):
                del running[-kernel.peers :]
            assert grid.progress > before, "a warp waits for ever"


def _only_polls(loop):
    accesses = [i for i in loop if {"global", "cluster"} & {*i.options}]
    return accesses and all(i.name == "ld" and {"relaxed", "acquire"} & {*i.options} for i in accesses)


class Warp:
    def __init__(self, grid, program, number):
        self.grid, self.program, self.number = grid, program, number
        special = {"%tid.x": 32 * number + LANES, "%ctaid.x": program.number, "%laneid": LANES}
        special |= {"%ctaid.z": 0, "global_smem": 0}
        special |= {"%cluster_ctarank": program.number % len(program.cluster.shared)}
        special |= {"%dynamic_smem_size": len(program.shared)}
        self.registers = {name: np.full(32, value, np.uint32) for name, value in special.items()}
        self.active, self.is_whole, self.signals_seen = LANES >= 0, True, None
        self.wipes, self.reading = {"shared": [], "global": []}, []
        self.barriers = self.fenced_after = 0

    def finish_wipes(self, space):
        for memory, places in self.wipes[space]:
            memory[places] = 255
        self.wipes[space].clear()

    def get(self, operand, type):
        dtype = TYPES[type]
        if operand == "%clock":
            self.registers[operand] = np.full(32, _rng.getrandbits(32), np.uint32)
        value = self.registers.get(operand, -1) if isinstance(operand, str) else operand
        if isinstance(value, int):
            return (
                np.full(32, value & (256**dtype.itemsize - 1), f"u{dtype.itemsize}").view(dtype)
                if type != "pred"
                else np.full(32, value != 0)
            )
        return value.view(dtype) if value.itemsize == dtype.itemsize else value.astype(dtype)

    def set(self, name, value):
        """A value that is narrower than its register fills it, as in a load."""
        size = 8 if name.startswith("%rd") or name in ("own", "place") else 2 if name.startswith("%rs") else 4
        value = value if value.dtype == bool or value.itemsize == size else value.astype(f"u{size}")
        if not self.is_whole:
            earlier = self.get(name, "pred" if value.dtype == bool else f"b{8 * size}")
            value = np.where(self.active, value, earlier.view(value.dtype))
        self.registers[name] = value

    def locate(self, space, address, size, lanes=None):
        """Some memory, and for each lane the indices of its `size` bytes there."""
        base, offset = address
        at = self.get(base, "s32" if space == "shared" else "s64")[self.active if lanes is None else lanes] + offset
        assert not (at % size).any(), "a misaligned access"
        spaces = {"shared": [(0, self.program.shared)], "cluster": [(0, self.program.cluster.shared.reshape(-1))]}
        for start, memory in spaces.get(space, self.grid.memory):
            if ((at >= start) & (at + size <= start + len(memory))).all():
                return memory, (at - start)[:, None] + np.arange(size)
        raise AssertionError(f"an access outside {space} memory")

    def run(self, code):
        """Gives way at a barrier, while wgmma runs, and after a failed poll until another warp signals.

        Of lanes that have parted, those furthest behind go first.
        """
        paths = {0: self.active}
        while paths:
            position = min(paths, key=lambda n: (len(paths) > 1 and code[n].name in _WHOLE_WARP, n))
            lanes, (guard, name, options, operands) = paths.pop(position), code[position]
            self.active = lanes & (self.get(guard.lstrip("!"), "pred") ^ (guard[0] == "!")) if guard else lanes
            self.is_whole = not (guard or paths) or self.active.all()
            following, self.grid.progress = [(position + 1, lanes)], self.grid.progress + 1
            if not self.is_whole and not self.active.any():
                pass
            elif name in ("bra", "ret"):
                following = [(position + 1, lanes & ~self.active), *((target, self.active) for target in operands)]
                following = [(target, mask) for target, mask in following if mask.any()]
                if operands and self.signals_seen is not None and _only_polls(code[operands[0] : position]):
                    while self.signals_seen == self.grid.signals:
                        yield
                    self.signals_seen = None
            elif name == "brx":
                following = [(operands[1][self.get(operands[0], "u32")[0]], lanes)]
            elif name == "barrier":
                self.finish_wipes("shared")
                cluster = self.program.cluster
                cluster.arrivals += "arrive" in options
                while "wait" in options and cluster.arrivals < len(cluster.shared) * self.program.warps:
                    yield
            elif name == "bar" and "warp" not in options:
                assert self.is_whole
                self.finish_wipes("shared")
                program = self.program
                goal = (program.arrivals // program.warps + 1) * program.warps
                program.arrivals += 1
                self.barriers += 1
                while program.arrivals < goal:
                    yield
            else:
                if name == "wgmma" and "wait_group" in options:
                    yield
                execute(self, name, options, operands)
            for target, mask in following:
                paths[target] = paths[target] | mask if target in paths else mask
