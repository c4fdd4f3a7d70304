"""Import four published models from their PyPI packages, and check and time each beside its usual runtime.

    pip install ".[interop,bench]" && python benchmarks/pretrained.py [--keras-python PYTHON]

The packages are downloaded into runs/pretrained and unpacked there, not installed. textgenrnn runs on Keras 2: give
--keras-python an interpreter that has TensorFlow 2.15. Without it, rnnc's side of that row stands alone.
Silero's file is TorchScript, which needs torch 2.15 or older.
"""

import argparse
import json
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from unittest.mock import MagicMock

import h5py
import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

import rnnc
from rnnc.bench.timing import microseconds

FOLDER = Path("runs/pretrained")
PACKAGES = ["g2p-en==2.1.0", "resemblyzer==0.1.4", "silero-vad==6.3", "textgenrnn==2.0.0"]
CPU = torch.device("cpu")
KERAS = """
import json, sys, timeit, numpy as np, tensorflow as tf
tf.config.threading.set_intra_op_parallelism_threads(1)
lstms = [tf.keras.layers.LSTM(128, return_sequences=True, name=name) for name in ("rnn_1", "rnn_2")]
model = tf.keras.Sequential([tf.keras.Input((40, 100)), *lstms])
model.load_weights(sys.argv[1], by_name=True)
x, run = tf.constant(json.load(sys.stdin)), tf.function(model)
print(json.dumps([run(x).numpy().tolist(), min(timeit.repeat(lambda: run(x), number=20, repeat=5)) / 20 * 1e6]))
"""


def fetch() -> None:
    if not (FOLDER / "g2p_en").exists():
        subprocess.run(
            [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", FOLDER, *PACKAGES], check=True
        )
        for archive in [*FOLDER.glob("*.tar.gz"), *FOLDER.glob("*.whl")]:
            shutil.unpack_archive(archive, FOLDER, "zip" if archive.suffix == ".whl" else None)


def report(
    name: str, runtime: str, ours: Callable[[], object], theirs: Callable[[], object] | float, check: str
) -> None:
    times = microseconds([ours, theirs], CPU) if callable(theirs) else [*microseconds([ours], CPU), theirs]
    print(
        f"| {name} | {times[0]:,.0f} | {runtime} | {times[1]:,.0f} | {times[1] / times[0]:.1f}x | {check} |", flush=True
    )


def agreement(got: Tensor, want: Tensor) -> str:
    error = float((got - want).norm() / want.norm())
    assert error < 1e-5, error
    return f"relative error {error:.0e}"


def g2p() -> None:
    sys.path.insert(0, str(FOLDER))
    sys.modules.update(dict.fromkeys(["nltk", "nltk.corpus", "nltk.tokenize", "inflect"], MagicMock()))  # for sentences
    from g2p_en import G2p

    theirs = G2p()
    arrays = {name: torch.tensor(value) for name, value in theirs.variables.items()}
    roles = {"w_ih": "weight_ih", "w_hh": "weight_hh", "b_ih": "bias_ih", "b_hh": "bias_hh"}
    path = FOLDER / "g2p.safetensors"
    save_file(
        {f"{s}.{role}": arrays[f"{s}_{name}"].contiguous() for s in ("enc", "dec") for name, role in roles.items()},
        path,
    )
    encoder, decoder = (rnnc.import_model(path, scope=scope).model.freeze() for scope in ("enc", "dec"))

    def predict(word: str) -> list[str]:
        _, state = encoder(torch.from_numpy(theirs.encode(word)))
        phonemes = ["<s>"]
        while phonemes[-1] != "</s>" and len(phonemes) < 22:
            y, state = decoder.step(arrays["dec_emb"][theirs.p2idx[phonemes[-1]], None], state)
            phonemes.append(theirs.idx2p[int(torch.nn.functional.linear(y, arrays["fc_w"], arrays["fc_b"]).argmax())])
        return phonemes[1:-1]

    word = "activationist"
    assert predict(word) == theirs.predict(word) and " ".join(predict(word)) == "AE2 K T IH0 V EY1 SH AH0 N IH0 S T"
    report("g2p-en, one word", "NumPy", lambda: predict(word), lambda: theirs.predict(word), " ".join(predict(word)))


def resemblyzer() -> None:
    path, theirs = FOLDER / "resemblyzer" / "pretrained.pt", torch.nn.LSTM(40, 256, 3, batch_first=True)
    weights = torch.load(path, map_location="cpu", weights_only=True)["model_state"]
    theirs.load_state_dict({name.removeprefix("lstm."): value for name, value in weights.items() if "lstm." in name})
    ours, x = rnnc.import_model(path).model.freeze(), torch.rand(1, 160, 40) * 0.1
    report(
        "Resemblyzer, 160 frames", "torch.nn", lambda: ours(x), lambda: theirs(x), agreement(ours(x)[0], theirs(x)[0])
    )


def silero() -> None:
    """The streaming LSTM, fed by the model's own front end with a sweep of tones."""
    theirs, path = (
        torch.jit.load(FOLDER / "silero_vad" / "data" / "silero_vad.jit")._model,
        FOLDER / "silero.safetensors",
    )
    save_file(theirs.decoder.state_dict(), path)
    ours, cell = rnnc.import_model(path).model.freeze(), theirs.decoder.rnn
    audio = torch.linspace(0, 150, 100 * 576).square().sin().view(100, 576) * 0.3
    frames = theirs.encoder(theirs.run_extractors(audio))[:, None, :, 0].contiguous()
    state, want = None, None
    for frame in frames:
        (_, state), want = ours.step(frame, state), cell(frame, want)
    check = agreement(torch.cat([state.h, state.c]), torch.cat(want))
    report("silero-vad, one step", "TorchScript", lambda: ours.step(frame, state), lambda: cell(frame, want), check)


def textgenrnn(keras_python: str | None) -> None:
    folder = FOLDER / "textgenrnn-2.0.0" / "textgenrnn"
    path, vocabulary = (
        folder / "textgenrnn_weights.hdf5",
        json.loads((folder / "textgenrnn_vocab.json").read_text("utf-8")),
    )
    low, high = (rnnc.import_model(path, scope=scope).model.freeze() for scope in ("rnn_1", "rnn_2"))
    names = [
        "embedding/embedding/embeddings",
        "attention/attention/attention_W",
        "output/output/kernel",
        "output/output/bias",
    ]
    with h5py.File(path) as file:
        table, attention, kernel, bias = (torch.tensor(np.array(file[f"{name}:0"])) for name in names)

    text = "What is the best way to get a new compu"
    for _ in range(3):
        x = table[[0] * (40 - len(text[-40:])) + [vocabulary[character] for character in text[-40:]]][None]
        features = torch.cat([x, y := low(x)[0], high(y)[0]], 2)[0]
        best = int(((features @ attention).softmax(0).t() @ features @ kernel + bias).argmax())
        text += next(character for character, number in vocabulary.items() if number == best)
    assert text.endswith("computer"), text
    check, theirs = 'continues "a new compu" with "ter"', float("nan")
    if keras_python:
        printed = subprocess.check_output([keras_python, "-c", KERAS, path], input=json.dumps(x.tolist()), text=True)
        want, theirs = json.loads(printed)
        check += f"; {agreement(high(low(x)[0])[0], torch.tensor(want))}"
    report("textgenrnn, 40 characters", "Keras, tf.function", lambda: high(low(x)[0]), theirs, check)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--keras-python")
    args = parser.parse_args()
    fetch()
    torch.set_num_threads(1)
    print("| model | rnnc, us | usual runtime | us | rnnc is | check |\n|---|---|---|---|---|---|")
    g2p(), resemblyzer(), silero(), textgenrnn(args.keras_python)


if __name__ == "__main__":
    main()
