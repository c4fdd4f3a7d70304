"""What an importer produces: a spec and weights in the making, and what it has to tell the user."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from rnnc.backends.source import indent
from rnnc.errors import FileError
from rnnc.interop.layouts import Part, call
from rnnc.ir.source import printable


def _within(prefix: str, part: Part) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": value for name, value in part.weights.items()}


def block(heading: str, parts: Sequence[Part], prefix: str = "") -> Part:
    lines = [f"{heading} {{", *indent(line for part in parts for line in part.text.split("\n")), "}"]
    weights = {name: value for n, part in enumerate(parts) for name, value in _within(f"{prefix}{n}", part).items()}
    return Part("\n".join(lines), weights)


def bidirectional(forward: Sequence[Part], backward: Sequence[Part], merge: str) -> Part:
    heading = f"bidirectional(merge = {merge})"
    sides = [block("forward", forward, "fw."), block("backward", backward, "bw.")]
    is_same = [part.text for part in forward] == [part.text for part in backward]
    return Part(block(heading, forward if is_same else sides).text, {**sides[0].weights, **sides[1].weights})


def directed(parts: Sequence[Part]) -> Part:
    """One direction as it is, or two with their outputs joined."""
    return parts[0] if len(parts) == 1 else bidirectional(parts[:1], parts[1:], "concat")


def embedding(table: Tensor) -> Part:
    return Part(call("embedding", *table.shape), {"embedding": table})


def dense(kernel: Tensor, bias: Tensor | None, activation: str = "identity") -> Part:
    options: dict[str, bool | str] = {} if activation == "identity" else {"activation": activation}
    if bias is None:
        return Part(call("dense", kernel.shape[1], **options, use_bias=False), {"kernel": kernel})
    return Part(call("dense", kernel.shape[1], **options), {"kernel": kernel, "bias": bias})


@dataclass
class Draft:
    input: str = ""
    parts: list[Part] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What was assumed, and where the model is called differently than before."""
    skipped: list[str] = field(default_factory=list)

    @property
    def weights(self) -> dict[str, Tensor]:
        return dict(block("", self.parts, "layers.").weights)

    def spec(self, origin: str) -> str:
        comments = [f"# {printable(line)}" for line in (f"Imported from {origin}.", *dict.fromkeys(self.notes))]
        return "\n".join([*comments, "", block("model Imported", [Part(f"input {self.input}"), *self.parts]).text, ""])


def in_scope(name: str, scope: str | None) -> bool:
    return scope is None or name == scope or (name.startswith(scope) and name[len(scope)] in "./")


def only(found: Iterable[str], scope: str | None) -> str:
    """The one recurrent network among `found`. How several are wired together is not in a file of weights."""
    names = sorted(set(found))
    if not names:
        raise FileError(f"it has no recurrent layer{f' under {scope!r}' if scope else ''}")
    if len(names) > 1:
        raise FileError(f"it has several recurrent networks, {', '.join(map(repr, names))}: choose one with --scope")
    return names[0]
