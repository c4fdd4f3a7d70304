"""PyTorch state dicts, pickled or as safetensors. They do not say how modules are wired, so one RNN is taken."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from pickle import UnpicklingError

import torch
from torch import Tensor

from rnnc.errors import FileError
from rnnc.interop.draft import Draft, directed, in_scope, only
from rnnc.interop.layouts import KINDS, Gates, Part, to_cell

_NAME = re.compile(r"(?:(.*)\.)?(weight_ih|weight_hh|weight_hr|bias_ih|bias_hh)(?:_l(\d+)(_reverse)?)?(.*)")


def read_state_dict(path: Path) -> dict[str, Tensor]:
    try:
        loaded = torch.load(path, map_location="cpu", weights_only=True)
    except UnpicklingError:
        message = "it is damaged, or holds objects that only running its code could load: save a state_dict() instead"
        raise FileError(message) from None
    return dict(_tensors(loaded, ""))


def _tensors(value: object, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value.detach()
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _tensors(item, f"{name}.{key}" if name else str(key))


def draft_from_torch(tensors: Mapping[str, Tensor], scope: str | None) -> Draft:
    matches = [match for name in tensors if (match := _NAME.fullmatch(name)) and in_scope(match[1] or "", scope)]
    only((match[1] or "" for match in matches), scope)
    layers: dict[int, dict[bool, dict[str, Tensor]]] = defaultdict(lambda: defaultdict(dict))
    for match in matches:
        if match[5]:
            raise FileError(f"{match[0]} belongs to a parametrization: remove that before saving")
        layers[int(match[3] or 0)][bool(match[4])][match[2]] = tensors[match[0]]
    draft, used = Draft(str(layers[0][False]["weight_ih"].shape[1])), {match[0] for match in matches}
    for number in range(len(layers)):
        draft.parts.append(directed([_cell(layers[number][side], draft) for side in (False, True)[: len(layers[0])]]))
    draft.notes.append("The input is batch-major, and the state is one entry for each layer, with c before h.")
    draft.skipped = [f"{name} (its place in the model is not recorded)" for name in tensors if name not in used]
    return draft


def _cell(weights: dict[str, Tensor], draft: Draft) -> Part:
    gates = Gates(
        "torch", weights["weight_ih"].t(), weights["weight_hh"].t(), weights.get("bias_ih"), weights.get("bias_hh")
    )
    if "weight_hr" in weights:
        return to_cell(
            "lstm", gates, {"projection.kernel": weights["weight_hr"].t()}, num_proj=len(weights["weight_hr"])
        )
    kind = KINDS.get(gates.recurrent.shape[1] // len(gates.recurrent))
    if kind is None:
        raise FileError(f"a weight_hh of shape {list(weights['weight_hh'].shape)} is no LSTM's, GRU's or RNN's")
    if kind == "basic_rnn":
        draft.notes.append("Assumed: the nonlinearity is tanh. For relu, add `activation = relu` and compile again.")
    return to_cell(kind, gates, reset_after=True) if kind == "gru" else to_cell(kind, gates)
