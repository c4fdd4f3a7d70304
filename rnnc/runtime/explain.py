"""What `Model.explain` says."""

import torch
from torch import Tensor

from rnnc.backends.select import dtype_name
from rnnc.backends.source import indent
from rnnc.runtime.arguments import autocast_dtype
from rnnc.runtime.dataflow import Dataflow
from rnnc.runtime.recurrence import Call, compiled
from rnnc.runtime.stages import Context, Scans
from rnnc.summary import launch_title


def explain_call(flow: Dataflow, x: Tensor, context: Context) -> str:
    first = context.weights[0] if context.weights else x
    dtype = autocast_dtype(first) or first.dtype
    like = torch.empty((*x.shape[:2], 0), dtype=dtype, device=x.device)
    trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *context.weights))
    frozen = context.packed is not None and not trains
    sizes = f"batch {x.shape[1 - flow.time_axis]}, {x.shape[flow.time_axis]} steps"
    lines = [f"{flow.network.name}: {sizes}, {dtype_name(dtype)} on {x.device}, {'with' if trains else 'no'} gradients"]
    for stage in flow.stages:
        if not isinstance(stage, Scans):
            continue
        masked, resets = context.live is not None, context.reset is not None
        call = Call(
            stage.digest,
            context.backend,
            context.precision,
            masked,
            resets,
            False,
            context.training and stage.is_noisy,
            (),
        )
        recurrence = compiled(call._replace(wanted=(True,) * len(compiled(call).inputs)) if trains else call)
        lines.append(launch_title(stage.scans))
        for name, wired in [("forward", recurrence.forward), *([("backward", recurrence.backward)] if trains else [])]:
            runner, reason = wired.runners.get(context.backend, context.precision, like)
            lines += indent([f"{name}: {reason}", *indent(runner.describe(like, frozen))])
    return "\n".join(lines)
