"""A network wired up for running: its stages in order, and where each finds its values."""

from __future__ import annotations

from torch import Tensor

from rnnc.ir import network as ir
from rnnc.passes.pair_directions import pair_directions
from rnnc.passes.split_loops import split_loops
from rnnc.runtime.stages import Context, Scans, Stage, stateless, zero_padding
from rnnc.runtime.state import StateLayout
from rnnc.runtime.weights import WeightTree


class Dataflow:
    def __init__(self, network: ir.Network, as_written: bool = False) -> None:
        """`as_written` keeps each cell in one loop."""
        self.network = network
        self.time_axis, self.per_step = int(not network.time_major), network.per_step
        self.ids, self.input_width = network.input.ids, network.input.width
        self.weights, self.state = WeightTree(network.weights), StateLayout(network.state)
        self.backward_paths = [scan.path for scan in network.scans if scan.backward]
        self.is_noisy = any(
            (isinstance(n, ir.Dropout) and n.p > 0) or (isinstance(n, ir.Scan) and n.cell.noises)
            for n in network.layers
        )
        self.hides_padding = _padding_could_reach_gradients(network)

        network, states = split_loops(network, as_written)
        self.layers: list[ir.Layer] = [network.input, *network.layers]
        """The layer that fills each slot."""
        slots = {layer: n for n, layer in enumerate(self.layers)}
        positions = {name: n for n, name in enumerate(self.weights.names)}

        def weights_of(layer: ir.Layer) -> list[int]:
            return (
                [positions[f"{layer.path}.{w.name}"] for w in layer.weights] if isinstance(layer, ir.Weighted) else []
            )

        self.stages: list[Stage] = []
        self.wiring: list[tuple[list[int], list[int], list[int]]] = []
        """For each stage: the slots that it reads, those that it fills, and those that are not needed after it."""
        for stage in pair_directions(network):
            if isinstance(stage, tuple):
                self.stages.append(
                    Scans(stage, network.time_major, list(map(weights_of, stage)), [states[s] for s in stage])
                )
            else:
                self.stages.append(stateless(stage, weights_of(stage), self.time_axis))
            layers = stage if isinstance(stage, tuple) else (stage,)
            self.wiring.append(([slots[s] for layer in layers for s in layer.sources], [slots[n] for n in layers], []))
        self.outputs = [slots[layer] for layer in network.outputs]
        for slot, spent in {slot: spent for sources, _, spent in self.wiring for slot in sources}.items():
            spent.append(slot)

    def run(self, x: Tensor, context: Context) -> list[Tensor]:
        values = {0: zero_padding(x, context.live) if self.hides_padding else x}
        for stage, (sources, targets, spent) in zip(self.stages, self.wiring, strict=True):
            for slot, value in zip(targets, stage(context, [values[slot] for slot in sources]), strict=True):
                values[slot] = value
            for slot in spent:
                del values[slot]
        return [values[slot] for slot in self.outputs]


def _padding_could_reach_gradients(network: ir.Network) -> bool:
    """Whether a dense or softmax layer sees the input's padding, on the way to a layer that then drops it."""
    raw: set[ir.Layer] = set() if network.input.ids else {network.input}
    for layer in network.layers:
        if not isinstance(layer, ir.Scan | ir.ZeroPadding | ir.Last) and not raw.isdisjoint(layer.sources):
            raw.add(layer)
    return raw.isdisjoint(network.outputs) and any(isinstance(layer, ir.Dense | ir.Softmax) for layer in raw)
