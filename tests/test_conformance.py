"""Values, nesting and gradients against results recorded from TensorFlow."""

import numpy as np
import pytest
import torch
from recorded import ALL_CASES, Recorded, nesting, tree
from support import ROOT, is_interpreted, leaves

import rnnc

NAMES = [name for name in ALL_CASES if not name.startswith(("keras", "static")) and "flat" not in name]
"""The others have conventions that belong to rnnc.tf1 and the Keras importer."""
CELLS = {"BasicRNNCell": "basic_rnn", "BasicLSTMCell": "basic_lstm", "LSTMCell": "lstm", "GRUCell": "gru"}


@pytest.fixture
def backend(backend, tight_device):
    """The interpreter runs programs one by one, and two are enough for an exchange."""
    if backend.name == "triton" and is_interpreted():
        tight_device(227 * 1024, processors=2)
    return backend


class Case(Recorded):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.variables = {}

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

    def run(self, backend, head=None):
        model = backend.compile(self.spec(head))
        for name, _ in list(model.named_parameters()):
            holder, _, last = name.rpartition(".")
            model.get_submodule(holder)._parameters[last] = self.tensor(self.variables[name])
        state = self.as_rnnc_nests(self["initial_state"])
        if self.driver == "cell_call":
            return model, model.step(self["inputs"], state)
        return model, model(self["inputs"], sequence_length=self["sequence_length"], initial_state=state)

    def results(self, backend):
        model, got = self.run(backend)
        keys = tree(self.json["outputs"], str), self.as_rnnc_nests(tree(self.json["final_state"], str))
        assert nesting(got) == nesting(keys)
        assert model.state_size == rnnc.map_state(lambda key: self.arrays[key].shape[-1], keys[1])
        results = dict(zip(leaves(keys), leaves(got), strict=True))
        if self.model["head"]:
            results[self.json["head_output"]] = self.run(backend, self.model["head"])[1][0]
        return results


@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_values_and_nesting(name, backend):
    case = Case(name, backend.device)
    case.assert_values(case.results(backend))


@pytest.mark.parametrize("name", NAMES)
def test_gradients(name, backend):
    case = Case(name, backend.device, requires_grad=True)
    case.assert_gradients(case.results(backend))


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
