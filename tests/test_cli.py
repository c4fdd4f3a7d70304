"""The command line."""

import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from support import ROOT, assert_near, run_python

import rnnc

SPECS, CHAR_RNN = ROOT / "specs", ROOT / "tests" / "conformance" / "checkpoints" / "char_rnn"


def test_trained_weights_give_tensorflows_outputs(cli, backend):
    description, arrays = json.loads((CHAR_RNN / "expected.json").read_text()), np.load(CHAR_RNN / "expected.npz")
    np.save("ids.npy", arrays[description["inputs"]])
    names = {f"state[{n}].{field}": f"{n}/{field}" for n in range(2) for field in "ch"}
    np.savez("state.npz", **{name: arrays[f"initial_state/{key}"] for name, key in names.items()})
    weights = CHAR_RNN / "weights.safetensors"
    cli("compile", SPECS / "char_rnn.rnn", "--set", "probabilities=1", "--weights", weights, "-o", "m.rnnc")
    where = ["--backend", backend.name, "--device", backend.device, "--precision", "ieee"]
    printed = cli("run", "m.rnnc", "--input", "ids.npy", "--state", "state.npz", "-o", "out.npz", *where)
    assert f"forward: {backend.name}" in printed and "random" not in printed
    for name, key in {"outputs": "head_output", **{name: f"final_state/{key}" for name, key in names.items()}}.items():
        np.testing.assert_allclose(np.load("out.npz")[name], arrays[key], rtol=1e-5, atol=1e-5)


def test_every_example_spec_checks(cli):
    paths = sorted(SPECS.rglob("*.rnn"))
    assert cli("check", *paths).count(": ok") == len(paths) > 5


def test_explain_draws_a_picture(cli, tmp_path):
    text = (SPECS / "custom_cell.rnn").read_text().replace("cifg", "门").replace("  output", "  # <script>\n  output")
    (tmp_path / "m.rnn").write_text(text, encoding="utf-8")
    cli("explain", "m.rnn", "--svg", "m.svg")
    lines = [element.text for element in ElementTree.parse("m.svg").iter() if element.tag.endswith("text")]
    assert {"门(128)", "phase 1: all units together", "product 128 -> 3 x 128", "c' = f * c + (1 - f) * j"} <= set(
        lines
    )


def test_run_on_random_data(cli):
    printed = cli("run", SPECS / "tagger.rnn", "--lengths", "3,0,12", "--set", "tags=4")
    assert "outputs: [3, 12, 4]" in printed and "state[1][0].h: [3, 16]" in printed and "weights: random" in printed


def test_bench_has_every_contender(cli):
    rows = cli("bench", SPECS / "tagger.rnn", "--batch", 2, "--steps", 3, "--seconds", 0).splitlines()
    assert [row.split()[:2] for row in rows[-6:]] == [
        [mode, name] for mode in ("inference", "training") for name in ("rnnc", "nn.LSTM", "eager")
    ]


def test_the_eager_peer_computes_the_same():
    from rnnc.bench.peers import eager_loop, torch_nn

    model = rnnc.compile("model M { input 3 time_major  repeat(2) { basic_lstm(4) } bidirectional { gru(2) } }")
    x = torch.randn(5, 2, 3)
    assert_near(eager_loop(model)(x), model(x)[0], 1e-6)
    peer, _ = torch_nn(model)
    assert [(module.mode, module.num_layers, module.bidirectional) for module in peer.recurrent] == [
        ("LSTM", 2, False),
        ("GRU", 1, True),
    ]
    assert [y.shape for y in peer(x)] == [(5, 2, 2)] * 2


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["check", "absent.rnn"], "cannot read absent.rnn"),
        (["check", "."], "not a compiled model"),
        (["explain", "tagger.rnn", "--set", "vocab"], "NAME=VALUE"),
        (["explain", "tagger.rnn", "--set", "vocab=many"], "must be a finite number"),
        (["explain", "tagger.rnn", "--set", "vocab=0"], "at least 1"),
        (["explain", "tagger.rnn", "--model", "Tager"], "did you mean `Tagger`"),
        (["compile", "tagger.rnn", "--target", "cuda:1"], "choose from cuda:80"),
        (["compile", "tagger.rnn", "-o", "tagger.rnn"], "left alone"),
        (["run", "tagger.rnn", "--input", "tagger.rnn"], "as a .npy file"),
        (["run", "tagger.rnn", "--state", "tagger.rnn"], "cannot read the state"),
        (["run", "tagger.rnn", "--weights", "tagger.rnn"], "as safetensors"),
        (["run", "tagger.rnn", "--weights", CHAR_RNN / "weights.safetensors"], "layers.0.embedding is missing"),
        (["run", "tagger.rnn", "--lengths", "1;2"], "whole numbers"),
        (["run", "tagger.rnn", "--device", "abacus"], "cannot use the device"),
        (["run", "tagger.rnn", "-o", "tagger.rnn"], "takes a .npz file"),
    ],
)
def test_errors_are_messages(arguments, message, cli):
    shutil.copy(SPECS / "tagger.rnn", ".")
    assert message in cli(*arguments, status=1)


def test_compile_never_discards_weights(cli, tmp_path):
    shutil.copy(SPECS / "tagger.rnn", ".")
    trained = rnnc.load("tagger.rnn")
    trained.save("tagger.rnnc")
    rnnc.load("tagger.rnn").save("other.rnnc")
    assert "with weights" in cli("compile", "tagger.rnn")
    assert "would discard" in cli("compile", "tagger.rnn", "--set", "tags=3", status=1)
    assert "would discard" in cli("compile", "other.rnnc", "-o", "tagger.rnnc", status=1)
    torch.testing.assert_close(rnnc.load("tagger.rnnc").state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_tensorflow_names_are_not_guessed():
    from rnnc.interop.tf_names import rename

    shapes = {"policy/kernel": (2, 2), "value/kernel": (2, 2)}
    layers = "model M {{ input 2 {} dense(2, use_bias = false) dense(2, use_bias = false) }}"
    with pytest.raises(rnnc.FileError, match="label the layers"):
        rename(shapes, rnnc.compile(layers.format(""))._flow.network)
    renamed = rename(shapes, rnnc.compile(layers.format("value:"))._flow.network)
    assert renamed == {"value/kernel": "value.kernel", "policy/kernel": "layers.1.kernel"}


@pytest.mark.gpu
def test_binaries_build_with_no_gpu(tmp_path):
    command = ["-m", "rnnc", "compile", SPECS / "custom_cell.rnn", "--target", "cuda:90"]
    assert "bytes of machine code" in run_python(*command, "-o", tmp_path / "m.rnnc", env={"TRITON_INTERPRET": "1"})
    assert ".target sm_90" in run_python(*command, "--emit", "ptx")


@pytest.mark.parametrize("stage, expected", [("ir", "loop {"), ("triton", "@gluon.jit"), ("llvm", '%"c_next"')])
def test_emit_prints_a_stage_and_writes_nothing(stage, expected, cli, tmp_path):
    assert expected in cli("compile", shutil.copy(SPECS / "custom_cell.rnn", tmp_path), "--emit", stage)
    assert len(list(tmp_path.iterdir())) == 1


def test_generated_source_is_the_same_in_every_process():
    command = ["-m", "rnnc", "compile", SPECS / "tagger.rnn", "--training", "--masked", "--emit", "triton"]
    assert run_python(*command, env={"PYTHONHASHSEED": "1"}) == run_python(*command, env={"PYTHONHASHSEED": "2"})


WITHOUT = """
import sys
sys.modules[sys.argv.pop(1)] = None
from rnnc.cli import main
main()
"""


@pytest.mark.parametrize(
    "missing, command", [("torch", "check"), ("torch", "compile"), ("triton", "compile"), ("triton", "run")]
)
def test_commands_work_without_what_they_do_not_need(missing, command, tmp_path):
    shutil.copy(SPECS / "tagger.rnn", tmp_path)
    assert "tagger" in run_python("-c", WITHOUT, missing, command, tmp_path / "tagger.rnn").lower()
