"""Running generated PyTorch code."""

import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from rnnc.backends.runner import Packed
from rnnc.backends.source import load
from rnnc.backends.torch.emit import SUPPORT, function_source, host_source, loops_source
from rnnc.ir.graph import Graph, Node, Type, walk
from rnnc.ir.ops import FUNCTIONS
from rnnc.passes.launch import Launch

Function = Callable[..., Sequence[Tensor]]
_precision_lock = threading.RLock()


def host(
    launch: Launch,
    loops: Function,
    exact: bool,
    products: str,
    bundles: Sequence[Function] = (),
    sweeps: Sequence[Function] = (),
) -> Function:
    """Runs what comes before and after the loops with PyTorch, and leaves the loops to `loops`.

    `exact` keeps TF32 out of cuBLAS's products, where the user has allowed it for other layers.
    """
    run = partial(load(host_source(launch, products))["run"], loops, bundles, sweeps)
    return partial(_exactly, run) if exact else run


def _exactly(run: Function, *arguments: object) -> Sequence[Tensor]:
    matmul = torch.backends.cuda.matmul
    with _precision_lock:  # the switch is process-wide, so it is only ever turned towards exact
        if matmul.fp32_precision != "tf32":
            return run(*arguments)
        matmul.fp32_precision = "ieee"
        try:
            return run(*arguments)
        finally:
            matmul.fp32_precision = "tf32"


class TorchRunner:
    def __init__(self, launch: Launch, exact: bool = False) -> None:
        self._run = host(launch, load(loops_source(launch))["loops"], exact, SUPPORT)

    def __call__(self, like: Tensor, packed: Packed, *inputs: Tensor | None) -> Sequence[Tensor]:
        return self._run(like, packed, *inputs)

    def describe(self, like: Tensor, frozen: bool) -> list[str]:
        return ["a Python loop of PyTorch ops, with the input products hoisted"]


@cache
def warn_of_fallback(reason: str) -> None:
    warnings.warn(f"rnnc runs a layer on the slower PyTorch backend, because {reason}", stacklevel=1)


def evaluate(nodes: Sequence[Node], weights: Mapping[str, Tensor]) -> dict[Node, Tensor]:
    """Values that depend on nothing but weights, which come by their keys, in float32 on the CPU."""
    leaves = [node for node in walk(nodes) if node.op == "weight"]
    first, like = _any_value(), torch.empty(0, dtype=torch.float32, device="cpu")
    run = load(function_source([first, *leaves], [first, *nodes]))["run"]
    _, *values = run(like, *(weights[leaf.attrs[0]] for leaf in leaves))
    return {node: torch.as_tensor(value, device="cpu") for node, value in zip(nodes, values, strict=True)}


@cache
def activation(name: str) -> Callable[[Tensor], tuple[Tensor]]:
    """One of the language's functions, over tensors."""
    value = _any_value()
    function: Callable[[Tensor], tuple[Tensor]] = load(function_source([value], [FUNCTIONS[name].build(value)]))["run"]
    return function


def _any_value() -> Node:
    return Graph().leaf("sequence", "v", Type((1,), per_row=True))
