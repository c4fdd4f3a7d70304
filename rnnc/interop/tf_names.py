"""Matching weights that carry TensorFlow's variable names with a network's layers."""

import re
from collections import defaultdict
from collections.abc import Mapping

from rnnc.errors import FileError
from rnnc.ir.network import Network, Scan, Weighted

_Signature = tuple[bool, frozenset[tuple[str, tuple[int, ...]]]]
"""Whether a layer runs backward, and the role and shape of each of its weights."""


def rename(shapes: Mapping[str, tuple[int, ...]], network: Network) -> dict[str, str]:
    """The network's name for each variable that has one.

    A variable is `<scope>/<role>`. A layer takes the scope with exactly its roles and shapes. Where several fit, it
    takes the one named like its label, or else their numbers (`cell_0`, `cell_1`) give the order. Nothing is guessed.
    """
    layers: dict[_Signature, list[Weighted]] = defaultdict(list)
    for layer in network.layers:
        if isinstance(layer, Weighted):
            is_backward = isinstance(layer, Scan) and "bw" in layer.path.split(".")
            layers[is_backward, frozenset((weight.name, weight.shape) for weight in layer.weights)].append(layer)

    roles = sorted({role for _, weights in layers for role, _ in weights}, key=len, reverse=True)
    variables: dict[str, dict[str, str]] = defaultdict(dict)
    for name in shapes:
        dotted = name.removesuffix(":0").replace("/", ".")
        if role := next((role for role in roles if f".{dotted}".endswith(f".{role}")), None):
            variables[dotted.removesuffix(role).rstrip(".")][role] = name
    scopes: dict[_Signature, list[str]] = defaultdict(list)
    for scope, names in variables.items():
        scopes["bw" in scope.split("."), frozenset((role, shapes[name]) for role, name in names.items())].append(scope)

    return {
        name: f"{layer.path}.{role}"
        for signature, group in layers.items()
        for layer, scope in _pair(group, scopes[signature])
        for role, name in variables[scope].items()
    }


def _pair(layers: list[Weighted], scopes: list[str]) -> list[tuple[Weighted, str]]:
    labelled = [(layer, layer.path) for layer in layers if layer.path in scopes]
    scopes = [scope for scope in scopes if all(scope != layer.path for layer in layers)]
    layers = [layer for layer in layers if (layer, layer.path) not in labelled]
    if len(layers) != len(scopes):
        return labelled
    if len({re.sub(r"_\d+", "", scope) for scope in scopes}) > 1:
        paths = ", ".join(layer.path for layer in layers)
        raise FileError(f"{', '.join(scopes)} would each fit {paths}: label the layers with these names")
    scopes.sort(key=lambda scope: [int(number) for number in re.findall(r"_(\d+)", scope)])
    return labelled + list(zip(layers, scopes, strict=True))
