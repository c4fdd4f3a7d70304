"""What a PyTorch user would run in place of a compiled model."""

from collections.abc import Callable, Sequence
from dataclasses import astuple
from typing import Any

import torch
from torch import Tensor, nn

from rnnc.backends.source import load
from rnnc.backends.torch import support
from rnnc.backends.torch.emit import function_source
from rnnc.ir.graph import Type, walk
from rnnc.ir.network import Cell, Scan, leaves
from rnnc.ir.step import INPUT, OUTPUT, noise_key, weight_key
from rnnc.passes.separate_heads import by_heads
from rnnc.passes.settle_noise import settle_noise
from rnnc.runtime.dataflow import Dataflow
from rnnc.runtime.model import Model
from rnnc.runtime.stages import Context, Scans, Stage, keep_mask


class Peer(nn.Module):
    """A model with other stages in place of its recurrent ones. Calling it gives the list of outputs."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model, self.flow = model, Dataflow(model._flow.network, as_written=True)
        self.weights = self.flow.weights.fetch(model)

    def forward(self, x: Tensor) -> list[Tensor]:
        return self.flow.run(x, Context(self.weights, [], None, None, False, self.training, "torch", "auto"))


def eager_loop(model: Model, wrap: Callable[[Any], Any] = lambda step: step) -> Peer:
    """The cell as written, one PyTorch op at a time. `wrap` is applied to the function of one step."""
    peer = Peer(model)
    for index, stage in enumerate(peer.flow.stages):
        if isinstance(stage, Scans):
            loops = [
                _EagerLoop(scan, w, stage.time_axis, wrap) for scan, w in zip(stage.scans, stage.weights, strict=True)
            ]
            peer.flow.stages[index] = _side_by_side(loops)
    return peer


def _side_by_side(layers: Sequence[Callable[[Context, Tensor], Tensor]]) -> Stage:
    return lambda context, sources: [layer(context, x) for layer, x in zip(layers, sources, strict=True)]


class _EagerLoop:
    def __init__(self, scan: Scan, weights: list[int], axis: int, wrap: Callable[[Any], Any]) -> None:
        self.cell, self.weights, self.axis = scan.cell, weights, axis
        self.steps = [wrap(_step_function(scan.cell, training)) for training in (False, True)]
        self.order = slice(None, None, -1 if scan.backward else 1)

    def __call__(self, context: Context, x: Tensor) -> Tensor:
        step, weights = self.steps[context.training], [context.weights[position] for position in self.weights]
        state = [x.new_zeros(x.shape[1 - self.axis], width) for width in leaves(self.cell.state)]
        noises = self.cell.noises if context.training else ()
        sequences = [x, *(keep_mask(x, self.axis, *astuple(noise)) for noise in noises)]
        outputs = []
        for inputs in list(zip(*(sequence.unbind(self.axis) for sequence in sequences), strict=True))[self.order]:
            y, *state = step(*inputs, *state, *weights)
            outputs.append(y)
        return torch.stack(outputs[self.order], self.axis)


def _step_function(cell: Cell, training: bool) -> Any:
    """(x, *noise masks, *state, *weights) -> (y, *state)"""
    step = settle_noise(cell.step, training)
    step, graph = step.rewritten(by_heads(walk(step.roots))), step.graph  # as anyone would write them
    inputs = [graph.leaf("sequence", INPUT, cell.input.type)]
    for index, noise in enumerate(cell.noises if training else ()):
        inputs.append(graph.leaf("sequence", noise_key(index), Type((noise.width,), per_row=True, boolean=True)))
    inputs += [state.value for state in step.states]
    inputs += [graph.leaf("weight", weight_key(index), Type(weight.shape)) for index, weight in enumerate(cell.weights)]
    outputs = [step.results[OUTPUT], *(state.next for state in step.states)]
    return load(function_source(inputs, outputs, products=__name__))["run"]


matmul = support.matmul


def batched(left: Tensor, right: Tensor, out: Tensor) -> Tensor:
    """For generated steps, in a way that autograd can follow."""
    return out.copy_(torch.bmm(left, right))


def torch_nn(model: Model) -> tuple[Peer, str]:
    """The nearest of torch.nn's cells at the same sizes, and their names. It has weights of its own."""
    peer, like = Peer(model), next(model.parameters())
    stages, modules = peer.flow.stages, nn.ModuleList()

    def module(scan: Scan, layers: int = 1, bidirectional: bool = False) -> Callable[[Tensor], Tensor]:
        kind, hidden, extra = _nearest(scan.cell)
        batch_first = not peer.flow.network.time_major
        made = kind(
            scan.cell.input_width, hidden, layers, batch_first=batch_first, bidirectional=bidirectional, **dict(extra)
        )
        modules.append(made.to(like))
        return lambda x: made(x)[0]

    for index, stage in enumerate(stages):
        if not isinstance(stage, Scans):
            continue
        first, last = stage.scans[0], stage.scans[-1]
        if len(stage.scans) == 2 and first.sources == last.sources and first.cell is last.cell:
            stages[index] = _halves(module(first, bidirectional=True))
            continue
        # cuDNN overlaps the layers of a stack, so a run of equal layers has to be one module.
        stop, top = index + 1, first
        while len(stage.scans) == 1 and stop < len(stages) and (above := _continues(stages[stop], top, peer.flow)):
            stages[stop], stop, top = (lambda context, sources: sources), stop + 1, above
        stages[index] = _side_by_side([_ignoring_context(module(scan, stop - index)) for scan in stage.scans])
    peer.add_module("recurrent", modules)
    return peer, ", ".join(sorted({f"nn.{type(made).__name__}" for made in modules}))


def _nearest(cell: Cell) -> tuple[Any, int, tuple[tuple[str, int], ...]]:
    if "gru" in cell.name:
        return nn.GRU, cell.output_width, ()
    if cell.name == "basic_rnn":
        return nn.RNN, cell.output_width, ()
    hidden = max(cell.output_width, *(state.value.type.width for state in cell.step.states))
    return nn.LSTM, hidden, (("proj_size", cell.output_width),) if cell.output_width < hidden else ()


def _continues(stage: Stage, below: Scan, flow: Dataflow) -> Scan | None:
    """The stage's scan, if it is one more layer like `below` and the only reader of that."""
    if not isinstance(stage, Scans) or len(stage.scans) > 1:
        return None
    (scan,) = stage.scans
    readers = [layer for layer in flow.layers if below in layer.sources]
    return scan if readers == [scan] and _nearest(scan.cell) == _nearest(below.cell) else None


def _halves(layer: Callable[[Tensor], Tensor]) -> Stage:
    return lambda context, sources: layer(sources[0]).chunk(2, -1)


def _ignoring_context(layer: Callable[[Tensor], Tensor]) -> Callable[[Context, Tensor], Tensor]:
    return lambda context, x: layer(x)
