"""Train a character model on any UTF-8 text, and sample from it.

    python examples/char_model.py [book.txt]
    torchrun --nproc-per-node 2 examples/char_model.py [book.txt]

Running it again resumes. With no file it learns from Python's own reference manual, which ships with Python.
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed.nn  # before a process group exists: see `main`
from torch import Tensor, distributed, nn
from tqdm import trange

import rnnc

SPEC = Path(__file__).parent.parent / "specs" / "char_rnn.rnn"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="?", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/char_model"), help="where to save and resume")
    parser.add_argument("--steps", type=int, default=600, help="how many updates this run makes; 0 only samples")
    parser.add_argument("--batch", type=int, default=32, help="rows in each process")
    parser.add_argument("--window", type=int, default=64, help="how many characters back the gradient reaches")
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--prompt", default="", help="default: the start of the text")
    parser.add_argument("--sample", type=int, default=400, help="how many characters to generate")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args()


def read_text(path: Path | None) -> str:
    try:
        return path.read_text(encoding="utf-8-sig") if path else "\n".join(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"cannot read {path} as UTF-8 text: {error}") from None


def encode(text: str, alphabet: str) -> Tensor:
    index = {character: number for number, character in enumerate(alphabet)}
    if unknown := set(text) - index.keys():
        raise SystemExit(f"the model has never seen {''.join(sorted(unknown))[:20]!r}: for a new text, use a new --out")
    return torch.tensor([index[character] for character in text], dtype=torch.long)


@torch.no_grad()
def sample(model: rnnc.Model, prompt: Tensor, count: int, temperature: float = 0.7) -> list[int]:
    logits, state = model(prompt[None])
    logits, ids = logits[:, -1], []
    for _ in range(count):
        drawn = torch.multinomial((logits / temperature).softmax(-1), 1)[:, 0]
        ids.append(int(drawn))
        logits, state = model.step(drawn, state)
    return ids


def train(args: argparse.Namespace, device: torch.device, rank: int, world: int) -> None:
    text, checkpoint = read_text(args.text), args.out / "checkpoint.pt"
    fresh = {"alphabet": "".join(sorted(set(text))), "width": args.width, "step": 0}
    saved = torch.load(checkpoint, map_location="cpu", weights_only=True) if checkpoint.exists() else fresh
    alphabet, first = saved["alphabet"], saved["step"]
    ids, prompt = encode(text, alphabet), encode(args.prompt or text[:20], alphabet)
    # Each row reads its own stretch of the text in order, so its state carries over from window to window.
    rows = min(args.batch, len(ids) // (world * (args.window + 1)))
    if rows < 1:
        raise SystemExit(f"the text has {len(ids)} characters, and needs {world * (args.window + 1)}: lower --window")
    stretches = ids[: len(ids) - len(ids) % (world * rows)].view(world, rows, -1)[rank].to(device)
    windows = (stretches.shape[1] - 1) // args.window

    torch.manual_seed(first)
    model = rnnc.load(SPEC, vocab=len(alphabet), embed=64, width=saved["width"], depth=1).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    if saved is not fresh:
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    trained = nn.parallel.DistributedDataParallel(model) if world > 1 else model

    state, losses = None, []
    for step in (bar := trange(first, first + args.steps, disable=rank > 0)):
        start = step % windows * args.window
        window = stretches[:, start : start + args.window + 1]
        logits, state = trained(window[:, :-1], initial_state=state if start else None)
        state = rnnc.map_state(torch.Tensor.detach, state)  # truncates the backpropagation here
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), window[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
        bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
        if rank == 0 and (len(losses) % 200 == 0 or len(losses) == args.steps):
            model.save(args.out / "model.rnnc")
            progress = {"step": step + 1, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(saved | progress, partial := checkpoint.with_suffix(".partial"))
            partial.replace(checkpoint)

    if rank == 0:
        if losses:
            print(
                f"steps {first} to {first + args.steps}: loss {losses[0]:.3f} -> {losses[-1]:.3f}, saved in {args.out}"
            )
        print("".join(alphabet[number] for number in prompt.tolist() + sample(model, prompt.to(device), args.sample)))


def main() -> None:
    args = parse_arguments()
    rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    device = torch.device(args.device)
    if device.type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", device.index or 0))))
    if world > 1:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(args, device, rank, world)
    if world > 1:
        # Gloo's threads abort the process if they are still at work when Python exits, and stop only once nothing holds
        # the group. DistributedDataParallel holds it until `train` returns. So would `torch.distributed.nn`, for ever,
        # if the optimizer were the first to import it.
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
