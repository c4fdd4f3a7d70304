"""Gate orders and weight layouts: the one place where other frameworks' become the built-in cells', and back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rnnc.errors import FileError
from rnnc.ir.network import OptionValue
from rnnc.language.expressions import spell

ORDERS = {
    "rnnc": {"lstm": "ijfo", "gru": "run", "basic_rnn": "h"},
    "torch": {"lstm": "ifjo", "gru": "run", "basic_rnn": "h"},
    "keras": {"lstm": "ifjo", "gru": "urn", "basic_rnn": "h"},
    "onnx": {"lstm": "iofj", "gru": "urn", "basic_rnn": "h"},
}
"""j and n are candidates, and u is the share of the old state that is kept."""
KINDS = {4: "lstm", 3: "gru", 1: "basic_rnn"}


@dataclass(frozen=True)
class Part:
    """Some layers in the spec language, with their weights by path."""

    text: str
    weights: Mapping[str, Tensor] = field(default_factory=dict)


def call(name: str, *arguments: OptionValue, **options: OptionValue) -> str:
    return (
        f"{name}({', '.join([*map(spell, arguments), *(f'{key} = {spell(value)}' for key, value in options.items())])})"
    )


@dataclass(frozen=True)
class Gates:
    """One direction's weights as most frameworks keep them, with the gates side by side in `framework`'s order."""

    framework: str
    input: Tensor
    """[D, gates * H]"""
    recurrent: Tensor
    """[H, gates * H]"""
    input_bias: Tensor | None = None
    recurrent_bias: Tensor | None = None

    def reordered(self, kind: str, framework: str) -> Gates:
        have, want = ORDERS[self.framework][kind], ORDERS[framework][kind]
        tensors = [self.input, self.recurrent, self.input_bias, self.recurrent_bias]
        shapes = [list(tensor.shape) for tensor in tensors if tensor is not None]
        if len({shape[-1] for shape in shapes}) > 1 or shapes[0][-1] % len(have) or [*map(len, shapes)][:2] != [2, 2]:
            raise FileError(f"weights of the shapes {shapes} are not those of a {kind} cell")
        moved = [
            t if t is None else torch.cat([t.chunk(len(have), -1)[have.index(g)] for g in want], -1) for t in tensors
        ]
        return Gates(framework, *moved)  # type: ignore[arg-type]


def to_cell(kind: str, gates: Gates, extra: Mapping[str, Tensor] | None = None, **options: OptionValue) -> Part:
    """The built-in cell that computes the same. `extra` has any weights that are already in its layout."""
    gates = gates.reordered(kind, "rnnc")
    kernel, width = torch.cat([gates.input, gates.recurrent]), gates.input.shape[1] // len(ORDERS["rnnc"][kind])
    zeros = kernel.new_zeros(kernel.shape[1])
    input_bias, recurrent_bias = (zeros if bias is None else bias for bias in (gates.input_bias, gates.recurrent_bias))
    layers, cut = {"": (kernel, input_bias + recurrent_bias)}, 2 * width
    if kind == "gru":
        bias = layers[""][1]
        layers = {"gates.": (kernel[:, :cut], bias[:cut]), "candidate.": (kernel[:, cut:], bias[cut:])}
    if options.get("reset_after"):
        del layers["candidate."]
        layers["candidate.input_projection."] = gates.input[:, cut:], input_bias[cut:]
        layers["candidate.hidden_projection."] = gates.recurrent[:, cut:], recurrent_bias[cut:]
    weights = {f"{name}kernel": pair[0] for name, pair in layers.items()} | dict(extra or {})
    if gates.input_bias is None:
        options["use_bias"] = False
    else:
        weights |= {f"{name}bias": pair[1] for name, pair in layers.items()}
    defaults = {"activation": "tanh", "recurrent_activation": "sigmoid", "reset_after": False}
    options = {name: value for name, value in options.items() if defaults.get(name) != value}
    # Only TensorFlow 1 adds to the forget gate at run time.
    return Part(call(kind, width, **options, **{"forget_bias": 0} if kind == "lstm" else {}), weights)


def from_cell(kind: str, weights: Mapping[str, Tensor], features: int, forget_bias: float, framework: str) -> Gates:
    """The reverse of `to_cell`, with both biases."""

    def layer(name: str) -> tuple[Tensor, Tensor]:
        kernel = weights[f"{name}kernel"]
        return kernel, weights.get(f"{name}bias", kernel.new_zeros(kernel.shape[1]))

    def as_gates(kernel: Tensor, bias: Tensor) -> list[Tensor]:
        return [kernel[:features], kernel[features:], bias, torch.zeros_like(bias)]

    parts = [as_gates(*layer("gates." if kind == "gru" else ""))]
    if "candidate.kernel" in weights:
        parts.append(as_gates(*layer("candidate.")))
    elif kind == "gru":
        (input_kernel, input_bias), (kernel, bias) = (layer(f"candidate.{n}_projection.") for n in ("input", "hidden"))
        parts.append([input_kernel, kernel, input_bias, bias])
    joined = [torch.cat(tensors, -1) for tensors in zip(*parts, strict=True)]
    if kind == "lstm":
        joined[2].chunk(4)[ORDERS["rnnc"][kind].index("f")].add_(forget_bias)
    return Gates("rnnc", *joined).reordered(kind, framework)
