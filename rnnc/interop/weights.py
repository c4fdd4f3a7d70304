"""Weight files that users bring."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from rnnc.interop.tf_names import rename
from rnnc.ir.network import Network
from rnnc.runtime.loading import fitted, read_weights


def weights_for(network: Network, path: Path) -> Mapping[str, Tensor]:
    """From a safetensors file, with either the model's parameter names or TensorFlow's variable names."""
    weights = read_weights(path)
    if weights.keys().isdisjoint(network.weights):
        names = rename({name: tuple(value.shape) for name, value in weights.items()}, network)
        weights = {names.get(name, name): value for name, value in weights.items()}
    return fitted(weights, network, path)
