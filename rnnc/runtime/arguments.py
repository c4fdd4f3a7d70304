"""Checking a call's arguments and turning them into tensors on the model's device."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from rnnc.backends.runner import is_plain
from rnnc.errors import InputError, InputTypeError
from rnnc.runtime.state import StateLayout

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32, torch.uint64)


def autocast_dtype(like: Tensor) -> torch.dtype | None:
    """What autocast would compute `like` in, or None where it is off or leaves the tensor alone."""
    device = like.device.type
    if like.is_meta or not torch.is_autocast_enabled(device) or like.dtype is torch.float64:
        return None
    return torch.get_autocast_dtype(device) if like.is_floating_point() else None


def as_tensor(value: Any, name: str) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, PackedSequence):
        raise InputTypeError(f"{name} cannot be a PackedSequence: pad it and pass sequence_length, or use rnnc.nn")
    if isinstance(value, list | tuple) and torch.compiler.is_compiling():
        return torch.tensor(value)
    if isinstance(value, np.ndarray | list | tuple | range):
        try:
            array = np.asarray(value)
            return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputTypeError(f"{name} is not an array of numbers: {error}") from None
    raise InputTypeError(f"{name} must be a tensor or a NumPy array, but it is a {type(value).__name__}")


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, which from the host to a GPU would wait for all earlier work there."""
    if not tensor.is_cpu or device.type != "cuda" or torch.compiler.is_compiling():
        return tensor.to(device)
    # A clone is never pinned, so it has been read by the time that this returns, and the caller may change its own.
    return tensor.clone().to(device, non_blocking=True)


def floats(value: Any, name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
    """A tensor has to match the model, as anywhere in PyTorch. An array is converted."""
    if not isinstance(value, Tensor):
        value = as_tensor(value, name)
        if not value.is_floating_point():
            raise InputTypeError(f"{name} must hold floating-point numbers, but it holds {value.dtype}")
        return value.to(device, dtype)  # type: ignore[no-any-return]
    if value.is_nested:
        raise InputTypeError(f"{name} cannot be a nested tensor: pad it, and pass sequence_length")
    if value.layout is not torch.strided:
        raise InputTypeError(f"{name} must be dense, but its layout is {value.layout}")
    if value.device != device:
        raise InputTypeError(f"{name} must be on {device} like the model, but it is on {value.device}")
    if value.dtype is not dtype and (dtype is torch.float64 or autocast_dtype(value) is None):
        raise InputTypeError(f"{name} must be {dtype} like the model, but it is {value.dtype}")
    return value


def integers(value: Any, name: str) -> Tensor:
    tensor = as_tensor(value, name)
    if tensor.dtype not in _INTEGERS and tensor.numel():
        raise InputTypeError(f"{name} must hold integers, but it holds {tensor.dtype}")
    return tensor.long()


def check_range(values: Tensor, high: int, what: str) -> None:
    """Require 0 <= values <= high. On a GPU the device asserts it, because looking would stall the host."""
    if torch.compiler.is_compiling() or not values.is_cpu:
        values = values if torch.compiler.is_compiling() else torch.func.debug_unwrap(values)
        torch._assert_async((values.clamp(0, high) == values).all(), f"{what} is out of range")
    elif values.numel():
        least, most = map(int, torch.func.debug_unwrap(values).aminmax())
        if least < 0 or most > high:
            raise InputError(f"{what} must be from 0 to {high}, but one is {least if least < 0 else most}")


def flags(value: Any, name: str, shape: tuple[int, ...], device: torch.device) -> Tensor:
    tensor = as_tensor(value, name)
    if tensor.dtype is not torch.bool:
        raise InputTypeError(f"{name} must be torch.bool, but it is {tensor.dtype}")
    if tensor.shape != shape:
        raise InputError(f"{name} must have shape {list(shape)}, but it has {list(tensor.shape)}")
    return moved(tensor, device)


def live_steps(
    sequence_length: Any, mask: Any, x: Tensor, time_axis: int, mark: Callable[[Tensor, int], Tensor] | None = None
) -> Tensor | None:
    """Which steps are real, laid out like the first two axes of `x`. None if all are. `mark` is a backend's way."""
    if sequence_length is None:
        return None if mask is None else flags(mask, "mask", tuple(x.shape[:2]), x.device)
    if mask is not None:
        raise InputError("give either sequence_length or mask, not both")
    lengths, batch, length = integers(sequence_length, "sequence_length"), x.shape[1 - time_axis], x.shape[time_axis]
    if lengths.shape != (batch,):
        raise InputError(f"sequence_length must have shape [{batch}], but it has {list(lengths.shape)}")
    mark = mark if mark and is_plain(lengths) else None
    if mark is None or lengths.is_cpu:
        check_range(lengths, length, "each sequence_length")
    if mark:
        return mark(moved(lengths, x.device), length)
    steps = torch.arange(length, device=x.device)
    return steps.unsqueeze(1 - time_axis) < moved(lengths, x.device).unsqueeze(time_axis)


def _check_shape(x: Tensor, axes: tuple[str, ...], fits: bool) -> Tensor:
    if x.dim() != len(axes) or not fits:
        raise InputError(f"the input must have shape [{', '.join(axes)}], but it has {list(x.shape)}")
    return x


def features(value: Any, axes: tuple[str, ...], width: int, like: Tensor) -> Tensor:
    x = floats(value, "the input", like.device, like.dtype)
    return _check_shape(x, (*axes, str(width)), x.shape[-1:] == (width,))


def token_ids(value: Any, axes: tuple[str, ...], device: torch.device) -> Tensor:
    ids = integers(value, "the input (token ids)")
    if isinstance(value, Tensor) and ids.device != device:
        raise InputTypeError(f"the input must be on {device} like the model, but it is on {ids.device}")
    return _check_shape(moved(ids, device), axes, True)


def state_leaves(state: Any, name: str, layout: StateLayout, batch: int, like: Tensor) -> list[Tensor | None]:
    leaves = layout.flatten(state, name)
    for position, (leaf, path, width) in enumerate(zip(leaves, layout.paths, layout.widths, strict=True)):
        if leaf is None:
            continue
        leaf = floats(leaf, name + path, like.device, like.dtype)
        if leaf.shape != (batch, width) and leaf.shape != (width,):
            expected = f"[{batch}, {width}] or [{width}]"
            raise InputError(f"{name}{path} must have shape {expected}, but it has {list(leaf.shape)}")
        leaves[position] = leaf if leaf.dim() == 2 else leaf.expand(batch, width)
    return leaves
