"""A float64 reading of a checked model, row by row and step by step. It shares no pass and no backend with rnnc."""

import operator

import torch
from torch.nn import functional

from rnnc.ir import network as ir
from rnnc.ir.graph import walk

POINTWISE = {
    **{name: getattr(torch, name) for name in ["sigmoid", "tanh", "relu", "exp", "log", "sqrt", "abs", "erf", "neg"]},
    **{"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv, "less": operator.lt},
    "softplus": lambda x: -functional.logsigmoid(-x),
    "max": lambda a, b: torch.where(a >= b, a, b),
    "min": lambda a, b: torch.where(a <= b, a, b),
    "select": torch.where,
    "matmul": operator.matmul,
    "sum": torch.sum,
    "transpose": torch.t,
    "expm1": torch.expm1,
    "variance": lambda v: v.var(correction=0),
}


def evaluate(nodes, given):
    values = {}
    for node in nodes:
        args = [values[arg] for arg in node.args]
        if node.op == "constant":
            values[node] = torch.tensor(node.attrs[0], dtype=torch.float64)
        elif not args:
            values[node] = given[node.attrs[0]]
        elif node.op == "slice":
            axis, start, stop = node.attrs
            values[node] = args[0].narrow(axis, start, stop - start)
        elif node.op == "concat":
            values[node] = torch.cat(args, node.attrs[0])
        elif node.op == "block_diagonal":
            values[node] = torch.block_diag(*args[0].chunk(node.attrs[0], 1))
        elif node.op == "spread":
            values[node] = args[0].expand(node.type.shape)
        else:
            values[node] = POINTWISE[node.op](*args)
    return values


def run_scan(scan, weights, x, initial, live, reset):
    """Outputs [B, T, n], the final states, and the states after each step. A row's padding is never looked at."""
    step = scan.cell.step
    nodes, rows = walk(step.roots), []
    given = {f"weight {index}": weights[f"{scan.path}.{w.name}"] for index, w in enumerate(scan.weights)}
    for row in range(len(x)):
        state, steps, pending_reset = [leaf[row] for leaf in initial], {}, False
        for t in reversed(range(x.shape[1])) if scan.backward else range(x.shape[1]):
            y = x.new_zeros(scan.width)
            if live[row, t]:
                if pending_reset if scan.backward else reset[row, t]:
                    state = [torch.zeros_like(leaf) for leaf in state]
                values = evaluate(nodes, given | {"x": x[row, t]} | {f"state {n}": v for n, v in enumerate(state)})
                y, state = values[step.results["y"]], [values[s.next] for s in step.states]
                pending_reset = reset[row, t]
            steps[t] = [y, *state]
        rows.append([*(torch.stack(column) for column in zip(*(steps[t] for t in sorted(steps)), strict=True)), *state])
    y, *rest = (torch.stack(column) for column in zip(*rows, strict=True))
    return y, rest[len(initial) :], rest[: len(initial)]


def run_network(network, weights, x, initial, live, reset, all_states):
    """The outputs and then the state's leaves, all batch-major. Dense layers are taken to have tanh."""
    values, remaining, states = {network.input: torch.where(live[..., None], x, 0)}, iter(initial), []
    for layer in network.layers:
        v, *others = (values[source] for source in layer.sources)
        match layer:
            case ir.Scan():
                own = [next(remaining) for _ in layer.cell.step.states]
                v, final, history = run_scan(layer, weights, v, own, live, reset)
                states += history if all_states else final
            case ir.Dense():
                v = torch.tanh(v @ weights[f"{layer.path}.kernel"] + weights[f"{layer.path}.bias"])
            case ir.Last():
                firsts = [first for width, first in layer.ends for _ in range(width)]
                rows = [row[real] if real.any() else 0 * row[:1] for row, real in zip(v, live, strict=True)]
                v = torch.stack([torch.where(torch.tensor(firsts), row[0], row[-1]) for row in rows])
            case ir.Join():
                v = torch.cat([v, *others], -1)
            case ir.Add():
                v = v + others[0]
            case ir.Softmax():
                v = v.softmax(-1)
            case _:
                v = v * live[..., None]
        values[layer] = v
    return [*(values[layer] for layer in network.outputs), *states]
