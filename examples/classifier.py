"""Tell two kinds of sequence apart with an LSTM of two units, and plot how its accuracy grows.

    python examples/classifier.py

A sequence has 10 numbers. One class starts 0, 1, 2, 3, 4 and is then noise; the other is all noise. A model that sees
only the last 5 numbers can only guess, and one that sees a sixth can tell.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor
from tqdm import trange

import rnnc

SPEC = Path(__file__).parent.parent / "specs" / "tutorials" / "classifier.rnn"
VIEWS = {"last 10": (10, 1), "last 6": (6, 1), "last 5": (5, 1), "as 5x2": (5, 2), "as 1x10": (1, 10)}
"""Steps and features."""


def sequences(count: int, steps: int, features: int, device: str) -> tuple[Tensor, Tensor]:
    x, labels = torch.rand(count, 10, device=device), torch.randint(2, (count,), device=device)
    x[labels == 1, :5] = torch.arange(5.0, device=device)
    return x[:, -steps * features :].reshape(count, steps, features), labels


def train(name: str, updates: int, device: str) -> dict[int, float]:
    """The accuracy on unseen sequences, by the number of updates."""
    steps, features = VIEWS[name]
    model = rnnc.load(SPEC, model="Classifier", features=features).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    test_x, test_labels = sequences(2000, steps, features, device)
    accuracy = {}
    for update in trange(1, updates + 1, desc=f"{name:8}"):
        x, labels = sequences(128, steps, features, device)
        optimizer.zero_grad()
        torch.nn.functional.nll_loss(model(x)[0].log(), labels).backward()
        optimizer.step()
        if update % 5 == 0 or update in (1, updates):
            with torch.no_grad():
                accuracy[update] = float((model(test_x)[0].argmax(1) == test_labels).float().mean())
    return accuracy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--plot", type=Path, default=Path("runs/classifier.png"))
    parser.add_argument("--updates", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    torch.manual_seed(args.seed)

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "updates", "ylabel": "accuracy on unseen sequences"})
    curves = {name: train(name, max(1, args.updates), args.device) for name in VIEWS}
    for name, accuracy in curves.items():
        axes.plot(list(accuracy), list(accuracy.values()), label=name)
        print(f"{name}: {accuracy[max(accuracy)]:.1%}")
    axes.legend()
    args.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.plot)
    print(f"wrote {args.plot}")


if __name__ == "__main__":
    main()
