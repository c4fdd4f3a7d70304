"""Recurrences as PyTorch sees them: under autograd, function transforms and torch.compile."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rnnc.backends.runner import Packed
from rnnc.runtime.recurrence import Call, Recurrence, compiled


def run(
    digest: str, backend: str, precision: str, flags: list[bool], inputs: list[Tensor | None], packed: Packed
) -> Sequence[Tensor]:
    """The public outputs of the scans behind `digest`, and possibly more. `flags` are those of a Call, in order."""
    wanted = [tensor is not None and tensor.requires_grad for tensor in inputs] if torch.is_grad_enabled() else []
    wanted = wanted if any(wanted) else []
    if torch.compiler.is_compiling():
        outputs: Sequence[Tensor] = torch.ops.rnnc.forward(digest, backend, precision, flags + wanted, inputs)
        return outputs
    call = _call(digest, backend, precision, flags + wanted)
    if is_transformed():
        return _traceable(call, inputs)
    if not wanted:
        return compiled(call).forward(inputs, packed)
    outputs = _Function.apply(compiled(call), *inputs)  # type: ignore[no-untyped-call]
    return outputs


def _call(digest: str, backend: str, precision: str, flags: Sequence[bool]) -> Call:
    return Call(digest, backend, precision, flags[0], flags[1], flags[2], flags[3], tuple(flags[4:]))


def is_transformed() -> bool:
    """Inside vmap, grad, jvp, forward-mode AD, a trace or a dispatch mode, all of which have to see every op."""
    if torch._C._are_functorch_transforms_active() or torch._C._len_torch_dispatch_stack():
        return True
    return torch.autograd.forward_ad._current_level >= 0 or torch._C._get_tracing_state() is not None


def _traceable(call: Call, inputs: Sequence[Tensor | None]) -> list[Tensor]:
    """Plain PyTorch ops."""
    return compiled(call._replace(backend="torch", wanted=(), traced=True)).forward(inputs)


def _spread_out(recurrence: Recurrence, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    spread: list[Tensor | None] = [None] * len(recurrence.inputs)
    for position, gradient in zip(recurrence.differentiated, gradients, strict=True):
        spread[position] = gradient
    return spread


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recurrence: Recurrence, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        outputs, public = recurrence.forward(inputs), len(recurrence.public)
        ctx.recurrence = recurrence
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, *outputs[public:])
        return tuple(outputs[:public])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        recurrence, saved = ctx.recurrence, ctx.saved_tensors
        is_batched = any(g is not None and torch._C._functorch.is_legacy_batchedtensor(g) for g in cotangents)
        if torch.is_grad_enabled() or is_batched or is_transformed():
            gradients = _backward_by_autograd(recurrence, saved[: len(recurrence.inputs)], cotangents)
        else:
            gradients = recurrence.backward([*saved, *_fill(recurrence, saved[0], cotangents)])
        return None, *_spread_out(recurrence, gradients)


def _fill(recurrence: Recurrence, like: Tensor, cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Zeros for the sequences that the loss does not use. For a state, None already means zeros."""
    filled = list(cotangents)
    for position, (index, key) in enumerate(recurrence.public):
        if filled[position] is None and (result := recurrence.forward.launch.programs[index].results.get(key)):
            filled[position] = like.new_zeros((*like.shape[:2], result.type.width))
    return filled


def _backward_by_autograd(
    recurrence: Recurrence, inputs: Sequence[Tensor | None], cotangents: Sequence[Tensor | None]
) -> Sequence[Tensor | None]:
    """Recompute from the inputs. Saved values have no history, so a second derivative through them would be wrong."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh aliases: one tensor may be several inputs, and each has to get only its own share.
        aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        outputs = _traceable(recurrence.call, aliases)
    used = [(y, g) for y, g in zip(outputs, cotangents, strict=True) if g is not None and y.requires_grad]
    sources = [alias for n, alias in enumerate(aliases) if alias is not None and n in recurrence.differentiated]
    if not used or not sources:
        return [None] * len(sources)
    ys, gs = zip(*used, strict=True)
    return torch.autograd.grad(ys, sources, gs, create_graph=create_graph, allow_unused=True)


# torch.compile sees each direction of differentiation as one opaque operator.


def _recurrence(digest: str, backend: str, precision: str, flags: Sequence[bool]) -> Recurrence:
    return compiled(_call(digest, backend, precision, flags))


@torch.library.custom_op("rnnc::forward", mutates_args=())
def _forward(digest: str, backend: str, precision: str, flags: list[bool], inputs: list[Tensor]) -> list[Tensor]:
    return [output.contiguous() for output in _recurrence(digest, backend, precision, flags).forward(inputs)]


@torch.library.custom_op("rnnc::backward", mutates_args=())
def _backward(digest: str, backend: str, precision: str, flags: list[bool], inputs: list[Tensor]) -> list[Tensor]:
    return [output.contiguous() for output in _recurrence(digest, backend, precision, flags).backward(inputs)]


@_forward.register_fake
def _(digest: str, backend: str, precision: str, flags: list[bool], inputs: list[Tensor]) -> list[Tensor]:
    return _recurrence(digest, backend, precision, flags).forward.empty_outputs(inputs[0])


@_backward.register_fake
def _(digest: str, backend: str, precision: str, flags: list[bool], inputs: list[Tensor]) -> list[Tensor]:
    return _recurrence(digest, backend, precision, flags).backward.empty_outputs(inputs[0])


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.settings = inputs[:-1]
    saved = output[len(_recurrence(*ctx.settings).public) :]
    ctx.mark_non_differentiable(*saved)
    ctx.save_for_backward(*inputs[-1], *saved)


def _differentiate(ctx: Any, cotangents: list[Tensor]) -> tuple[Any, ...]:
    recurrence = _recurrence(*ctx.settings)
    gradients = _backward(*ctx.settings, [*ctx.saved_tensors, *cotangents[: len(recurrence.public)]])
    return None, None, None, None, _spread_out(recurrence, gradients)


_forward.register_autograd(_differentiate, setup_context=_save)
