"""Values, nesting and gradients against results recorded from TensorFlow."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ROOT, leaves

import rnnc

CASES = Path(__file__).parent / "conformance" / "cases"
NAMES = sorted(path.stem for path in CASES.glob("*.json") if not path.stem.startswith("keras"))
CELLS = {"BasicRNNCell": "basic_rnn", "BasicLSTMCell": "basic_lstm", "LSTMCell": "lstm", "GRUCell": "gru"}


def tree(description, leaf):
    if not isinstance(description, dict):
        return None if description is None else leaf(description)
    if description["type"] == "LSTMStateTuple":
        return rnnc.LSTMStateTuple(**{name: tree(item, leaf) for name, item in description["fields"].items()})
    return tuple(tree(item, leaf) for item in description["items"])


def nesting(value):
    return (type(value), [nesting(item) for item in value]) if isinstance(value, tuple) else None


class Case:
    def __init__(self, name):
        self.json, self.arrays = json.loads((CASES / f"{name}.json").read_text()), np.load(CASES / f"{name}.npz")
        self.model, self.variables = self.json["model"], {}
        self.driver = self.model["driver"]["function"]

    def cell(self, cell, path):
        """The cell in the spec language. Notes which of TensorFlow's variables each parameter is."""
        if cell["class"] == "DropoutWrapper":
            return self.cell(cell["cell"], path)
        if cell["class"] == "ResidualWrapper":
            return f"residual {{ {self.cell(cell['cell'], f'{path}.0')} }}"
        if cell["class"] == "MultiRNNCell":
            return f"stack {{ {' '.join(self.cell(inner, f'{path}.{n}') for n, inner in enumerate(cell['cells']))} }}"
        self.variables |= {f"{path}.{role.replace('/', '.')}": key for role, key in cell["variables"].items()}
        return f"{CELLS[cell['class']]}({', '.join(f'{k} = {str(v).lower()}' for k, v in cell['args'].items())})"

    def both(self, fw, bw, label, merge="none"):
        fw, bw = self.cell(fw, f"{label}.fw.0"), self.cell(bw, f"{label}.bw.0")
        return f"{label}: bidirectional(merge = {merge}) {{ forward {{ {fw} }} backward {{ {bw} }} }}"

    def spec(self, head):
        model, embedding = self.model, self.model["embedding"]
        lines = [f"input {'ids' if embedding else self.json['sizes']['input']}", "time_major" * self.json["time_major"]]
        if embedding:
            lines.append(f"table: embedding({embedding['vocab_size']}, {embedding['size']})")
            self.variables["table.embedding"] = embedding["variable"]
        if self.driver == "bidirectional_dynamic_rnn":
            lines.append(self.both(model["cell_fw"], model["cell_bw"], "rnn"))
        elif self.driver == "stack_bidirectional_dynamic_rnn":
            pairs = zip(model["cells_fw"], model["cells_bw"], strict=True)
            lines += [self.both(fw, bw, f"rnn{n}", "concat") for n, (fw, bw) in enumerate(pairs)]
        else:
            lines.append(f"rnn: {self.cell(model['cell'], 'rnn')}")
        if head:
            if self.driver == "bidirectional_dynamic_rnn":
                lines[-1] = lines[-1].replace("merge = none", "merge = concat")
            lines += ["last" * (head["steps"] == "last")]
            if head.get("dense_units"):
                lines.append(f"head: dense({head['dense_units']})")
                self.variables |= {f"head.{role}": key for role, key in head["variables"].items()}
            lines += ["softmax" * head["softmax"]]
        return "\n".join(lines)

    def as_rnnc_nests(self, state):
        """TensorFlow groups the states of a bidirectional stack by direction, and the language by layer."""
        return tuple(zip(*state, strict=True)) if self.driver.startswith("stack") and state else state

    def run(self, backend, tensor, head=None):
        model = backend.compile(self.spec(head))
        parameters = {name: tensor(self.variables[name]) for name, _ in model.named_parameters()}
        model.load_state_dict(parameters)
        for name, parameter in parameters.items():
            holder, _, last = name.rpartition(".")
            model.get_submodule(holder)._parameters[last] = parameter
        x, state = tensor(self.json["inputs"]), self.as_rnnc_nests(tree(self.json["initial_state"], tensor))
        if self.driver == "cell_call":
            return model, model.step(x, state)
        return model, model(x, sequence_length=tree(self.json["sequence_length"], tensor), initial_state=state)

    def results(self, backend, tensors, requires_grad):
        """Each result under the key of TensorFlow's."""

        def tensor(key):
            if key not in tensors:
                value = torch.tensor(self.arrays[key], device=backend.device)
                tensors[key] = value.requires_grad_(requires_grad and value.is_floating_point())
            return tensors[key]

        model, got = self.run(backend, tensor)
        keys = tree(self.json["outputs"], str), self.as_rnnc_nests(tree(self.json["final_state"], str))
        assert nesting(got) == nesting(keys)
        assert model.state_size == rnnc.map_state(lambda key: self.arrays[key].shape[-1], keys[1])
        results = dict(zip(leaves(keys), leaves(got), strict=True))
        if self.model["head"]:
            results[self.json["head_output"]] = self.run(backend, tensor, self.model["head"])[1][0]
        return results


@pytest.mark.parametrize("name", NAMES)
def test_values_and_nesting(name, backend):
    case = Case(name)
    with torch.no_grad():
        results = case.results(backend, {}, requires_grad=False)
    for key, value in results.items():
        np.testing.assert_allclose(
            value.cpu().numpy(), case.arrays[key], rtol=1e-5, atol=1e-5, err_msg=key, strict=True
        )


@pytest.mark.parametrize("name", NAMES)
def test_gradients(name, backend):
    case, tensors = Case(name), {}
    results = case.results(backend, tensors, requires_grad=True)
    cotangents = {key: torch.tensor(case.arrays[stored]) for key, stored in case.json["cotangents"].items()}
    sum((results[key].cpu() * cotangent).sum() for key, cotangent in cotangents.items()).backward()
    for key, stored in case.json["gradients"].items():
        got, want = tensors[key].grad.cpu().numpy().ravel()[:: stored["stride"]], case.arrays[stored["key"]].ravel()
        assert np.linalg.norm(got - want) <= 1e-4 * np.linalg.norm(want), key


def test_gru_with_reset_after_matches_keras(backend):
    case = Case("keras_gru_reset_after")
    layer = case.model["layer"]
    kernel, recurrent, bias = (case.arrays[layer["variables"][role]] for role in ("kernel", "recurrent_kernel", "bias"))
    (wz, wr, wn), (uz, ur, un), (bz, br, bn) = (np.split(matrix, 3, -1) for matrix in (kernel, recurrent, bias))
    weights = {
        "gates.kernel": np.block([[wr, wz], [ur, uz]]),
        "gates.bias": np.hstack([br, bz]).sum(0),
        "candidate.input_projection.kernel": wn,
        "candidate.input_projection.bias": bn[0],
        "candidate.hidden_projection.kernel": un,
        "candidate.hidden_projection.bias": bn[1],
    }
    model = backend.compile(f"input {len(kernel)}  rnn: gru({len(recurrent)}, reset_after = true)")
    model.rnn.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    (initial,) = tree(case.json["initial_state"], case.arrays.get)
    outputs, _ = model(case.arrays["inputs"], initial_state=initial)
    np.testing.assert_allclose(outputs.detach().cpu(), case.arrays[case.json["outputs"]], rtol=1e-5, atol=1e-5)


TUTORIALS = {
    "seed_0_embedding_bilstm": ("embedding", "BothWays", {}),
    "seed_0_embedding_lstm": ("embedding", "OneWay", {}),
    "seed_0_lstm_128_64_step": ("cells", "TaperedLSTM", {}),
    "seed_0_lstm_3x128_step": ("cells", "DeepLSTM", {}),
    "seed_0_lstm_step": ("cells", "LSTM", {}),
    "seed_0_rnn_32_64_step": ("cells", "TaperedRNN", {}),
    "seed_0_rnn_step": ("cells", "RNN", {}),
    "seed_1_rnn_3x128_step": ("cells", "DeepRNN", {}),
    "seed_2_lstm_128_256": ("cells", "WideLSTM", {}),
    "seed_2_rnn_5": ("cells", "RNN", {"features": 3, "width": 5}),
    "seed_3_lstm": ("cells", "LSTM", {"features": 30}),
    "seed_3_lstm_2x128": ("cells", "DeepLSTM", {"features": 30, "depth": 2}),
    "seed_3_lstm_step": ("cells", "LSTM", {"features": 30}),
    "seed_3_rnn_step": ("cells", "RNN", {"features": 30}),
    "seed_4_classifier_10x1": ("classifier", "Classifier", {}),
    "seed_4_classifier_1x10": ("classifier", "Classifier", {"features": 10}),
    "seed_4_classifier_5x1": ("classifier", "Classifier", {}),
    "seed_4_classifier_5x2": ("classifier", "Classifier", {"features": 2}),
    "seed_4_classifier_6x1": ("classifier", "Classifier", {}),
    "seed_4_classifier_dense": ("classifier", "DenseClassifier", {}),
}


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("seed")])
def test_tutorial_specs_give_the_tutorials_results(name, tmp_path):
    from safetensors.numpy import save_file

    from rnnc.interop.weights import weights_for

    case, (file, model_name, options) = Case(name), TUTORIALS[name]
    model = rnnc.load(ROOT / "specs" / "tutorials" / f"{file}.rnn", model=model_name, **options)
    save_file({key: case.arrays[key] for key in case.json["variables"]}, tmp_path / "tf.safetensors")
    model.load_state_dict(weights_for(model._flow.network, tmp_path / "tf.safetensors"))
    x, state = case.arrays["inputs"], tree(case.json["initial_state"], case.arrays.get)
    outputs, _ = model.step(x, state) if case.driver == "cell_call" else model(x, initial_state=state)
    want = case.arrays[case.json["head_output" if case.model["head"] else "outputs"]]
    np.testing.assert_allclose(outputs.detach(), want, rtol=1e-5, atol=1e-5)
