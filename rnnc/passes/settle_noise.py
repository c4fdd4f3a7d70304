"""Keep one side of each dropout and zoneout: the random one for training, or its expectation.

noisy(select(keep, v / 0.9, 0), v)    ->    select(keep, v / 0.9, 0)    or    v
"""

from rnnc.ir.graph import Graph
from rnnc.ir.step import Step


def settle_noise(step: Step, training: bool) -> Step:
    # A graph of its own, so that later passes leave the checked cell as it is.
    return step.rewritten(lambda node, args: args[0 if training else 1] if node.op == "noisy" else None, Graph())
