"""A float64 reading of a checked cell, row by row and step by step. It shares no pass and no backend with rnnc."""

import operator

import torch
from torch.nn import functional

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
