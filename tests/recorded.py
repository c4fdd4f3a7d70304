"""Reading the results that were recorded from TensorFlow."""

import json
from pathlib import Path

import numpy as np
import torch

import rnnc

RECORDED = Path(__file__).parent / "conformance"
ALL_CASES = sorted(path.stem for path in (RECORDED / "cases").glob("*.json"))


def tree(description, leaf):
    if not isinstance(description, dict):
        return None if description is None else leaf(description)
    if description["type"] == "LSTMStateTuple":
        return rnnc.LSTMStateTuple(**{name: tree(item, leaf) for name, item in description["fields"].items()})
    return {"tuple": tuple, "list": list}[description["type"]](tree(item, leaf) for item in description["items"])


def nesting(value):
    return (type(value), [nesting(item) for item in value]) if isinstance(value, tuple | list) else None


class Recorded:
    def __init__(self, name, device="cpu", requires_grad=False):
        stem = RECORDED / (name if "/" in name else f"cases/{name}")
        self.json, self.arrays = json.loads(stem.with_suffix(".json").read_text()), np.load(stem.with_suffix(".npz"))
        self.model, self.driver = self.json["model"], self.json["model"]["driver"]["function"]
        self.device, self.requires_grad, self.tensors = device, requires_grad, {}

    def tensor(self, key):
        if key not in self.tensors:
            value = torch.tensor(self.arrays[key], device=self.device)
            self.tensors[key] = value.requires_grad_(self.requires_grad and value.is_floating_point())
        return self.tensors[key]

    def __getitem__(self, field):
        return tree(self.json[field], self.tensor)

    def assert_values(self, results):
        """`results` has tensors under the keys of TensorFlow's."""
        for key, value in results.items():
            got = value.detach().cpu().numpy()
            np.testing.assert_allclose(got, self.arrays[key], rtol=1e-5, atol=1e-5, err_msg=key, strict=True)

    def assert_gradients(self, results):
        cotangents = {key: torch.tensor(self.arrays[stored]) for key, stored in self.json["cotangents"].items()}
        sum((results[key].cpu() * cotangent).sum() for key, cotangent in cotangents.items()).backward()
        for key, stored in self.json["gradients"].items():
            got, want = self.tensors[key].grad.cpu().numpy().ravel()[:: stored["stride"]], self.arrays[stored["key"]]
            assert np.linalg.norm(got - want.ravel()) <= 1e-4 * np.linalg.norm(want), key
