"""Scans that share a launch, compiled for each kind of call that they get."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from rnnc.backends.runner import Packed, is_plain
from rnnc.backends.select import Runners
from rnnc.backends.torch.support import wide_dtype
from rnnc.errors import BackendError, InputError
from rnnc.ir.graph import walk
from rnnc.ir.network import Scan
from rnnc.ir.printer import format_step
from rnnc.ir.step import INPUT, LIVE, OUTPUT, RESET, gradient_key, history_key, noise_key, state_key, weight_key
from rnnc.passes import Variant
from rnnc.passes.launch import Launch, Slot, launches

_registry: dict[str, tuple[Sequence[Scan], bool]] = {}


def register(scans: Sequence[Scan], time_major: bool) -> str:
    """A digest that stands for these scans. torch.compile can hold a string, and equal layers then share kernels."""
    parts: list[object] = [time_major]
    for scan in scans:
        step = scan.cell.step
        nodes = walk(step.roots)
        quotes = [span.quote() for span in dict.fromkeys(node.span for node in nodes) if span]
        leaves = [node.attrs for node in nodes if node.attrs]
        parts += [
            scan.cell.name,
            scan.backward,
            len(scan.weights),
            len(scan.cell.noises),
            format_step(step),
            leaves,
            quotes,
        ]
    digest = hashlib.sha256(ascii(parts).encode()).hexdigest()
    _registry.setdefault(digest, (scans, time_major))
    return digest


class Call(NamedTuple):
    """Everything about a call, other than its tensors, that decides what runs."""

    digest: str
    backend: str
    precision: str
    masked: bool
    resets: bool
    all_states: bool
    noisy: bool
    wanted: tuple[bool, ...]
    """For each input, whether it needs a gradient. Empty if nothing will be differentiated."""
    traced: bool = False


@cache
def compiled(call: Call) -> Recurrence:
    return Recurrence(call)


class Recurrence:
    """Maps flat lists of tensors onto the launches' slots.

    Inputs are, for each scan: x; live, reset and noise masks if the call has them; initial states; weights.
    Outputs are, for each scan, y and the states; after those of all scans comes what is saved for backward.
    """

    def __init__(self, call: Call) -> None:
        if call.digest not in _registry:
            raise BackendError("this graph was exported from a model that is not loaded: call rnnc.load on it first")
        scans, time_major = _registry[call.digest]
        self.call, self.scans = call, scans
        self.inputs: list[Slot] = []
        self.public: list[Slot] = []
        for index, scan in enumerate(scans):
            states = range(len(scan.cell.step.states))
            keys = [INPUT, *[LIVE] * call.masked, *[RESET] * call.resets]
            keys += [*map(noise_key, range(len(scan.cell.noises) * call.noisy)), *map(state_key, states)]
            self.inputs += [(index, key) for key in (*keys, *map(weight_key, range(len(scan.weights))))]
            self.public += [
                (index, key) for key in (OUTPUT, *map(history_key if call.all_states else state_key, states))
            ]
        wanted = {slot for slot, needed in zip(self.inputs, call.wanted, strict=False) if needed}
        variants = [
            Variant(
                call.masked,
                call.resets,
                call.all_states,
                call.noisy,
                frozenset(key for owner, key in wanted if owner == index) if call.wanted else None,
                call.traced,
            )
            for index in range(len(scans))
        ]
        forward, backward = launches(scans, variants, time_major)
        self.saved = [slot for slot in backward.inputs if slot in forward.outputs] if backward else []
        self.forward = _Wired(forward, self.inputs, self.public + self.saved, call)
        if backward:
            self.cotangents = [(index, gradient_key(key)) for index, key in self.public]
            gradients = [(index, gradient_key(key)) for index, key in self.inputs]
            self.differentiated = [n for n, slot in enumerate(gradients) if call.wanted[n] and slot in backward.outputs]
            """The positions of the inputs that get a gradient: those that want one and that the cell uses."""
            sources = self.inputs + self.saved + self.cotangents
            self.backward = _Wired(backward, sources, [gradients[n] for n in self.differentiated], call)


class _Wired:
    """A launch that takes `sources`, of which the first is a sequence, and gives `targets`."""

    def __init__(self, launch: Launch, sources: list[Slot], targets: list[Slot], call: Call) -> None:
        self.launch, self.runners = launch, Runners(launch)
        self._backend, self._precision, self._targets = call.backend, call.precision, targets
        positions = {slot: position for position, slot in enumerate(sources)}
        # A state that is not among the sources starts at zero: the None that __call__ appends.
        self.takes = [positions.get(slot, -1) for slot in launch.inputs]
        self.gives = [launch.outputs.index(slot) for slot in targets]
        # The sizes of a traced call, which always has the PyTorch backend, may be symbols that have no hash.
        self._forms = lru_cache(0 if call.backend == "torch" else 64)(partial(forms, launch, launch.inputs, True))

    def __call__(self, tensors: Sequence[Tensor | None], packed: Packed = None) -> list[Tensor]:
        like, tensors = tensors[0], (*tensors, None)
        assert like is not None
        inputs = [tensors[position] for position in self.takes]
        self._check(like, inputs)
        runner, _ = self.runners.get(self._backend if all(map(is_plain, inputs)) else "torch", self._precision, like)
        if torch._C._is_any_autocast_enabled():  # everything has been cast already
            with torch._C._DisableAutocast():
                outputs = runner(like, packed, *inputs)
        else:
            outputs = runner(like, packed, *inputs)
        return [outputs[position] for position in self.gives]

    def empty_outputs(self, like: Tensor) -> list[Tensor]:
        """Tensors with the shapes and dtypes of the targets."""
        return [
            like.new_empty(shape, dtype=dtype)
            for shape, dtype in forms(self.launch, self._targets, False, like.shape[:2], like.dtype)
        ]

    def _check(self, like: Tensor, inputs: list[Tensor | None]) -> None:
        """Kernels trust what they are given. Autograd, for one, does not notice `model.half()` before backward."""
        device = like.device
        for tensor, (shape, dtype) in zip(inputs, self._forms(like.shape[:2], like.dtype), strict=True):
            if tensor is not None and (tensor.dtype is not dtype or tensor.shape != shape or tensor.device != device):
                raise InputError(
                    f"a layer needs {dtype} {list(shape)} on {device}, but it got {tensor.dtype} {list(tensor.shape)} "
                    f"on {tensor.device}: all its tensors must match its input, and may not change before backward"
                )


def forms(
    launch: Launch, slots: Sequence[Slot], are_inputs: bool, lead: tuple[int, ...], dtype: torch.dtype
) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """The shape and dtype of each slot's tensor, where sequences begin with the sizes in `lead`."""
    found = []
    for index, key in slots:
        program = launch.programs[index]
        is_result = not are_inputs and key in program.results
        node = (program.results if is_result else program.inputs)[key]
        is_state = node.op == "state" and not is_result
        outer = (lead[1 - launch.time_axis],) if is_state else lead if node.type.per_row else ()
        own = torch.bool if node.type.boolean else wide_dtype(dtype) if key in program.wide else dtype
        found.append(((*outer, *(node.type.shape or (1,))), own))
    return found
