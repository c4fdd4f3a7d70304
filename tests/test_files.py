"""Specs as people save them, and the .rnnc folder."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pkgutil import resolve_name

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, assert_near

import rnnc
from rnnc.language import check, source_of
from rnnc.listing import Listing, Setting

CUSTOM = (ROOT / "specs" / "custom_cell.rnn").read_text()


def outputs(path, **options):
    torch.manual_seed(0)
    return rnnc.load(path, features=3, width=4, **options)(torch.ones(1, 2, 3))


@pytest.mark.parametrize(
    "content",
    [
        CUSTOM.encode("utf-8-sig"),
        CUSTOM.replace("\n", "\r\n").encode(),
        CUSTOM.replace("\n", "\r").encode(),
        CUSTOM.replace("  ", "\t").replace(" = ", "\u00a0=\u3000").encode(),
        CUSTOM.replace("\n", "  # 门 مرحبا \u2028 (\n\n").rstrip().encode(),
        ("# d\xe9j\xe0 vu\n" + CUSTOM).encode("cp1252"),
    ],
    ids=["bom", "crlf", "cr", "spaces", "comments", "legacy_comment"],
)
def test_a_spec_reads_the_same_however_it_was_saved(content, tmp_path):
    (tmp_path / "saved.rnn").write_bytes(content)
    assert_near(outputs(tmp_path / "saved.rnn"), outputs(ROOT / "specs" / "custom_cell.rnn"), 0)


def test_utf16_is_named_as_the_cause(tmp_path):
    (tmp_path / "saved.rnn").write_text(CUSTOM, encoding="utf-16")
    with pytest.raises(rnnc.FileError, match="save the spec as UTF-8"):
        rnnc.load(tmp_path / "saved.rnn")


@pytest.mark.parametrize(
    "name", ["lambda", "tl", "torch", "range", "rows", "step", "sigmoid_", "门", "x_ahead", "like", "t"]
)
def test_names_and_paths_stay_text(name, tmp_path, backend):
    path = tmp_path / 'a"""\nraise SystemExit #\\.rnn'
    text = (
        CUSTOM.replace("cifg", name)
        .replace("  f =", f"  {name} =")
        .replace("f * c + (1 - f)", f"{name} * c + (1 - {name})")
    )
    path.write_text(text, encoding="utf-8")
    torch.manual_seed(0)
    model = rnnc.load(path, features=3, width=4, backend=backend.name, precision="ieee").to(backend.device)
    assert_near(model(torch.ones(1, 2, 3, device=backend.device)), outputs(ROOT / "specs" / "custom_cell.rnn"), 1e-5)


PIECES = (
    "{ } ( ) [ ] , : = ' @ * / - 0 1 2.5 1e99 x h c' none true tanh split linear input if else state param output \n"
)
PIECES += " repeat(2) last bidirectional residual forward ids time_major gru(2) dense(2) model cell name= . #"


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(
    st.lists(
        st.tuples(st.integers(0, 999), st.integers(0, 2), st.sampled_from([*PIECES.split(" "), ""])),
        min_size=1,
        max_size=3,
    )
)
def test_any_edit_gives_a_plan_or_a_diagnostic(edits):
    tokens = re.findall(r"\w+'?|\S|\n", re.sub("#.*", "", CUSTOM).strip())
    for position, length, piece in edits:
        tokens[position % len(tokens) : position % len(tokens) + length] = [piece]
    try:
        assert Listing(check(source_of(" ".join(tokens))), Setting(training=True)).plan()
    except rnnc.SpecError as error:
        assert str(error)


@pytest.mark.parametrize(
    "text",
    [
        "#" * (2**20 + 1),
        "model M { input " + "(" * 5000,
        "model M { input 1 " + "repeat(99) { " * 9 + "gru(1)" + " }" * 10,
    ],
    ids=["size", "nesting", "repeats"],
)
def test_limits_are_refused(text):
    with pytest.raises(rnnc.SpecError, match="limit"):
        rnnc.compile(text)


def test_long_specs_need_no_deep_recursion():
    lines = "\n".join(["v = tanh(v) + h"] * 1500)
    cell = f"cell c {{ state h: 2 \n v = {' + '.join('x' * 1500)} \n {lines} \n h' = v \n output v }}"
    model = rnnc.compile(cell + "model M { input 2 c }")
    x = torch.zeros(1, 1, 2, requires_grad=True)
    model(x)[0].sum().backward()
    assert x.grad.tolist() == [[[1500, 1500]]]


@pytest.fixture
def saved(tmp_path):
    model = rnnc.load(ROOT / "specs" / "tagger.rnn", vocab=7).bfloat16()
    model.save(tmp_path / "m.rnnc")
    return model, tmp_path / "m.rnnc"


def assert_holds(folder, model):
    torch.testing.assert_close(rnnc.load(folder).state_dict(), model.state_dict(), rtol=0, atol=0)


def test_save_keeps_options_weights_and_dtype(saved):
    model, folder = saved
    assert_holds(folder, model)
    with pytest.raises(rnnc.FileError, match=r"embedding must be \[8, 5\], but it is \[7, 5\]"):
        rnnc.load(folder, vocab=8)


def test_saving_again_replaces_only_what_rnnc_wrote(saved):
    _, folder = saved
    (folder / "notes.txt").write_text("mine")
    model = rnnc.load(ROOT / "specs" / "custom_cell.rnn")
    model.save(folder)
    assert_holds(folder, model)
    suffixes = sorted(path.suffix for path in folder.iterdir() if path.name != ".lock")
    assert suffixes == ["", ".json", ".rnn", ".safetensors", ".txt"]


def test_saves_at_the_same_time_leave_one_of_them_whole(tmp_path):
    models = [rnnc.load(ROOT / "specs" / "lstm.rnn", width=8) for _ in range(4)]
    with ThreadPoolExecutor(len(models)) as pool:
        for _ in range(5):
            list(pool.map(lambda model: model.save(tmp_path / "m.rnnc"), models))
            stored = next(rnnc.load(tmp_path / "m.rnnc").parameters())
            assert any(torch.equal(stored, next(model.parameters())) for model in models)


@pytest.mark.parametrize("moment", ["rnnc.runtime.artifact._verified", "rnnc.runtime.loading.load_file"])
def test_a_load_that_a_save_overtakes_gives_the_new_model(moment, saved, monkeypatch):
    newer, real = rnnc.load(ROOT / "specs" / "custom_cell.rnn"), resolve_name(moment)

    def save_first(*arguments):
        monkeypatch.undo()
        newer.save(saved[1])
        return real(*arguments)

    monkeypatch.setattr(moment, save_first)
    assert_holds(saved[1], newer)


@pytest.mark.parametrize("writes", range(3))
def test_an_interrupted_save_leaves_the_old_model(writes, saved, monkeypatch):
    (model, folder), remaining = saved, iter(range(writes))

    def fill_the_disk(descriptor):
        if next(remaining, None) is None:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fill_the_disk)
    with pytest.raises(rnnc.FileError, match="No space left"):
        rnnc.load(ROOT / "specs" / "custom_cell.rnn").save(folder)
    assert_holds(folder, model)


def test_a_folder_that_is_no_model_is_left_alone(saved, tmp_path):
    (tmp_path / "site").mkdir()
    for name in ("thesis.tex", "manifest.json"):
        (tmp_path / "site" / name).write_text("{}")
        with pytest.raises(rnnc.FileError):
            saved[0].save(tmp_path / "site")
    assert [path.read_text() for path in (tmp_path / "site").iterdir()] == ["{}", "{}"]


@pytest.mark.parametrize("pattern", ["*.safetensors", "*.rnn", "manifest.json"])
def test_a_damaged_file_is_refused_by_name(pattern, saved):
    (path,) = saved[1].glob(pattern)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(rnnc.FileError, match=path.name):
        rnnc.load(saved[1])


@pytest.mark.parametrize(
    "change, message", [({"rnnc_format": 2}, "upgrade rnnc"), ({"spec": {"file": "../x", "sha256": ""}}, "damaged")]
)
def test_a_strange_manifest_is_refused(change, message, saved):
    path = saved[1] / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(rnnc.FileError, match=message):
        rnnc.load(saved[1])


def test_loading_runs_no_code_from_the_folder(saved, backend):
    paths = list((saved[1] / "kernels").iterdir())
    for path in paths:
        path.write_text("raise SystemExit")
    model = rnnc.load(saved[1], backend=backend.name).to(backend.device, torch.float32)
    assert paths and model([[1, 2]])[0].shape == (1, 2, 9)


def test_format_1_always_loads():
    model = rnnc.load(ROOT / "tests" / "formats" / "1.rnnc")
    expected = json.loads((ROOT / "tests" / "formats" / "1.json").read_text())
    assert_near(model(expected["inputs"], expected["sequence_length"])[0], torch.tensor(expected["outputs"]), 1e-5)
