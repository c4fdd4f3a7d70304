"""A network in words, for the command line and `explain`."""

from collections.abc import Sequence

from rnnc.ir import network as ir
from rnnc.language.expressions import spell


def launch_title(scans: Sequence[ir.Scan]) -> str:
    return " beside ".join(f"{scan.path} = {scan.cell.call}" for scan in scans)


def summarize(network: ir.Network) -> str:
    steps = "T, B" if network.time_major else "B, T"
    options = ", ".join(f"{name} = {spell(value)}" for name, value in network.options.items())
    outputs = [f"[{steps if network.per_step else 'B'}, {layer.width}]" for layer in network.outputs]
    weights = network.weights
    width = max(map(len, weights), default=0)
    return "\n".join(
        [
            f"model {network.name}{f'({options})' if options else ''}",
            f"input: [{steps}] token ids" if network.input.ids else f"input: [{steps}, {network.input.width}]",
            f"output: {outputs[0] if len(outputs) == 1 else '(' + ', '.join(outputs) + ')'}",
            f"state: {ir.format_state(network.state)}",
            f"parameters: {sum(weight.size for weight in weights.values()):,}",
            *(f"    {name:{width}}  {list(weight.shape)}" for name, weight in weights.items()),
        ]
    )
