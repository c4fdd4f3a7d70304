"""Find what a step can work out a step early, while it waits for other programs or for the tensor cores.

    loop { g = sigmoid(z[t])                g = sigmoid(z[0])
           d' = (d * g) @ U }       ->      loop { send d * g;  g = sigmoid(z[t + 1]);  d' = what arrives @ U }

Backward redoes every activation from saved values, and all of that would otherwise come before its exchange.
"""

from rnnc.ir.graph import Node, dependents, walk
from rnnc.passes.split_gates import COLLECTIVES, GateLoop

_QUICK = ("spread", "add", "sub", "mul", "neg", "abs", "less", "select", "max", "min", "relu")
"""Carrying the result of one of these would take a register, and save next to nothing."""


def early_work(loop: GateLoop) -> list[Node]:
    """The loads that the first phase waits for, and the slow functions of them alone, with all that lies between."""
    late = dependents(loop.nodes, lambda node: node.op in ("carry", *COLLECTIVES))
    slow = [node for node in walk(loop.phases[0]) if node not in late and node.op not in _QUICK]
    return [node for node in walk(slow) if node.type.per_row]
