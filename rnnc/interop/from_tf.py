"""TensorFlow 1 checkpoints. They hold no graph, so the model is read off the variables' names and shapes."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from rnnc.errors import FileError
from rnnc.interop.draft import Draft, bidirectional, block, dense, embedding, in_scope, only
from rnnc.interop.layouts import Part, call
from rnnc.interop.tf_bundle import Bundle
from rnnc.ir.network import OptionValue

_SLOT = re.compile(r"(Adam|AdamW|Adamax|Nadam|Momentum|RMSProp|Adagrad|Adadelta|Ftrl|ExponentialMovingAverage)(_\d+)?")
_OLDER_NAMES = [
    (r"/(weights|Linear/Matrix)$", "/kernel"),
    (r"/(biases|Linear/Bias)$", "/bias"),
    (r"(?<=LSTMCell)/W_0$", "/kernel"),
    (r"(?<=LSTMCell)/B$", "/bias"),
    (r"(?<=LSTMCell)/W_P_0$", "/projection/kernel"),
    (r"/(W_[FIO]_diag|Gates|Candidate|FW|BW)(?=/|$)", lambda match: match[0].lower()),
    (r"/MultiRNNCell/Cell(\d+)/", r"/multi_rnn_cell/cell_\1/"),
]
_ROLE = re.compile(r"(.*?)/((?:gates/|candidate/(?:\w+_projection/)?|projection/)?(?:kernel|bias)|w_[ifo]_diag)")
_PLACE = re.compile(
    r"(?P<root>.*?)(?:/cell_(?P<level>\d+)/bidirectional_rnn)?(?:/(?P<side>fw|bw))?"
    r"(?:/(?:rnn/)?multi_rnn_cell/cell_(?P<depth>\d+))?/[^/]*"
)


def find_prefix(path: Path) -> Path | None:
    """From a folder, a prefix, or one of a checkpoint's files."""
    if not path.is_dir():
        prefix = Path(re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", str(path)))
        return prefix if Path(f"{prefix}.index").is_file() else None
    indices = sorted([*path.glob("*.index"), *path.glob("variables/variables.index")])
    if len(indices) > 1 and (path / "checkpoint").is_file():
        latest = re.search(
            r'^model_checkpoint_path: ".*?([^/\\"]*)"', (path / "checkpoint").read_text("utf-8"), re.MULTILINE
        )
        indices = [index for index in indices if latest and index.stem == latest[1]] or indices
    if len(indices) > 1:
        raise FileError(f"it holds several checkpoints: name one of {', '.join(index.stem for index in indices)}")
    return indices[0].with_suffix("") if indices else None


def read_variables(prefix: Path, scope: str | None, skipped: list[str]) -> dict[str, Tensor]:
    """The model's own variables, under today's names."""
    bundle, variables = Bundle(prefix), {}
    for name in bundle.names:
        is_slot = "/" in name and _SLOT.fullmatch(name.rpartition("/")[2])
        if is_slot or re.fullmatch(r"(.*/)?beta[12]_power(_\d+)?", name) or not bundle.is_float(name):
            skipped.append(f"{name} (training state)")
        elif not in_scope(name, scope):
            skipped.append(f"{name} (out of scope)")
        else:
            current = name
            for pattern, replacement in _OLDER_NAMES:
                current = re.sub(pattern, replacement, current)  # type: ignore[call-overload]
            variables[current] = bundle.tensor(name)
    return variables


@dataclass(frozen=True)
class _Cell:
    scope: str
    part: Part
    features: int
    width: int


def _as_cell(scope: str, roles: dict[str, Tensor]) -> _Cell | None:
    name = scope.rpartition("/")[2].lower()
    options: dict[str, OptionValue] = {}
    if "gates.kernel" in roles:
        kind, kernel = "gru", roles["gates.kernel"]
        width = units = kernel.shape[-1] // 2
        options |= {"reset_after": True} if "candidate.hidden_projection.kernel" in roles else {}
    elif "kernel" in roles and re.search("lstm", name) and roles["kernel"].dim() == 2:
        kind, kernel = "basic_lstm" if "basic" in name else "lstm", roles["kernel"]
        units = kernel.shape[1] // 4
        width = roles["projection.kernel"].shape[-1] if "projection.kernel" in roles else units
        options |= {"use_peepholes": True} if "w_f_diag" in roles else {}
        options |= {"num_proj": width} if "projection.kernel" in roles else {}
        options |= {"forget_bias": 0} if "cudnn" in name else {}
    elif "kernel" in roles and re.search("basic_?rnn", name):
        kind, kernel = "basic_rnn", roles["kernel"]
        width = units = kernel.shape[-1]
    else:
        return None
    return _Cell(scope, Part(call(kind, units, **options), roles), len(kernel) - width, width)


def draft_from_tf(prefix: Path, scope: str | None) -> Draft:
    draft = Draft()
    variables = read_variables(prefix, scope, draft.skipped)
    scopes: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, value in variables.items():
        if match := _ROLE.fullmatch(name):
            scopes[match[1]][match[2].replace("/", ".")] = value
    cells = [cell for name, roles in scopes.items() if (cell := _as_cell(name, roles))]
    if not cells:
        raise FileError("no variable is named like one of TensorFlow 1's cells: describe the model with --spec")
    rest = {name: value for name, value in variables.items() if not any(in_scope(name, cell.scope) for cell in cells)}
    for cell in cells:
        if strange := [name for name in variables if in_scope(name, cell.scope) and not _is_role(name, cell.scope)]:
            raise FileError(f"no built-in cell has {', '.join(strange)}: describe the cell with --spec")
    draft.parts, features, width = _recurrent_layers(cells, scope)
    draft.input = str(features)

    tables = [name for name, value in rest.items() if "embed" in name.lower() and value.shape[1:] == (features,)]
    if len(tables) == 1:
        draft.input, draft.parts = "ids", [embedding(rest.pop(tables[0])), *draft.parts]
        draft.notes.append(f"Assumed: {tables[0]} is the embedding of the input.")
    heads = [name for name, value in rest.items() if name.endswith("/kernel") and value.shape[:-1] == (width,)]
    if len(heads) == 1:
        draft.parts.append(dense(rest.pop(heads[0]), rest.pop(heads[0].removesuffix("kernel") + "bias", None)))
        draft.notes.append(f"Assumed: {heads[0]} is a dense layer on every output step, with no activation or softmax.")
    if any("lstm" in cell.part.text and "forget_bias" not in cell.part.text for cell in cells):
        draft.notes.append("Assumed: forget_bias = 1.0, and no cell_clip or proj_clip.")
    draft.notes.append("Assumed: tanh activations, batch-major input and no ResidualWrapper. For others, use --spec.")
    draft.skipped += [f"{name} (its place in the model is not recorded)" for name in rest]
    return draft


def _is_role(name: str, scope: str) -> bool:
    return bool((match := _ROLE.fullmatch(name)) and match[1] == scope)


def _recurrent_layers(cells: list[_Cell], scope: str | None) -> tuple[list[Part], int, int]:
    """The layers, their input width and their output width."""
    places = [(match, cell) for cell in cells if (match := _PLACE.fullmatch(f"/{cell.scope}"))]
    only((match["root"].lstrip("/") for match, _ in places), scope)
    levels: dict[int, dict[str, dict[int, _Cell]]] = defaultdict(lambda: defaultdict(dict))
    for match, cell in places:
        stack = levels[int(match["level"] or -1)][match["side"] or ""]
        if stack.setdefault(int(match["depth"] or -1), cell) is not cell:
            only((other.scope for other in cells), scope)
    parts, features, width = [], 0, 0
    for level, sides in sorted(levels.items()):
        if sorted(sides) not in ([""], ["bw", "fw"]):
            raise FileError("it has one direction of a bidirectional network, so describe the model with --spec")
        stacks = [sorted(sides[side].items()) for side in sorted(sides, reverse=True)]
        if any([depth for depth, _ in stack] not in ([-1], [*range(len(stack))]) for stack in stacks):
            raise FileError("some layers of a MultiRNNCell have no variables of their own: describe it with --spec")
        features, width = features or stacks[0][0][1].features, sum(stack[-1][1].width for stack in stacks)
        bodies = [
            stack[0][1].part if stack[0][0] < 0 else block("stack", [c.part for _, c in stack]) for stack in stacks
        ]
        parts.append(
            bodies[0] if len(bodies) == 1 else bidirectional(bodies[:1], bodies[1:], "concat" if level >= 0 else "none")
        )
    return parts, features, width
