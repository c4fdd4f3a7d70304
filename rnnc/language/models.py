"""Checking a model: its nested layers become a flat Network."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from rnnc.errors import suggest
from rnnc.ir import network as ir
from rnnc.ir.network import Cell, Group, Network, OptionValue, StateTree, Weight
from rnnc.ir.source import Span
from rnnc.language import syntax
from rnnc.language.cells import check_cell
from rnnc.language.diagnostics import Mistakes, Report, mistake
from rnnc.language.expressions import Scope, bind_arguments, spell
from rnnc.language.limits import MAX_LAYERS, MAX_PARAMETERS
from rnnc.language.reserved import LOAD_KEYWORDS, MODEL_ATTRIBUTES, check_attribute

_BLOCKS = ("stack", "repeat", "bidirectional", "reverse", "residual")
_STATELESS = ("embedding", "dense", "dropout", "softmax", "last")
_L = TypeVar("_L", bound=ir.Layer)


@dataclass(frozen=True)
class _Place:
    path: str = ""
    backward: bool = False
    branched: bool = False
    """Inside a block whose two sides have to meet again."""

    def inside(self, name: str) -> "_Place":
        return replace(self, path=f"{self.path}.{name}" if self.path else name)


_Flow = tuple[ir.Layer, ...]
"""What passes from layer to layer: one value, or the two directions while nothing has joined them."""


def check_model(
    definition: syntax.ModelDefinition, cells: Mapping[str, syntax.CellDefinition], given: Mapping[str, OptionValue]
) -> Network:
    return _ModelChecker(definition, cells).check(given)


class _ModelChecker:
    def __init__(self, definition: syntax.ModelDefinition, cells: Mapping[str, syntax.CellDefinition]) -> None:
        self.definition, self.definitions = definition, cells
        self.scope, self.report = Scope(), Report()
        self.cells: dict[tuple[object, ...], Cell] = {}
        self.layers: list[ir.Layer] = []
        self.ends: dict[ir.Layer, tuple[tuple[int, bool], ...]] = {}
        """For each value, which of its columns were computed backward. `last` takes those from the first step."""
        self.summed_directions: set[ir.Layer] = set()
        """Sums of two directions, and dropouts of those: `last` has to be taken before them."""
        self.per_step = True
        self.entries = self.parameters = 0

    def check(self, given: Mapping[str, OptionValue]) -> Network:
        name, body = self.definition.name, self.definition.body
        for option, _ in self.definition.options:
            if option.text in LOAD_KEYWORDS:
                message = f"`{option.text}` is a keyword of `rnnc.load`"
                raise mistake("reserved-name", message, option.span, "rename the option")
        for cell in self.definitions.values():
            if cell.name.text in _BLOCKS + _STATELESS:
                raise mistake("reserved-name", f"`{cell.name.text}` is a layer", cell.name.span, "rename the cell")
        options = self.scope.bind_options(self.definition, given)
        if not body or not isinstance(body[0], syntax.InputDeclaration):
            help = "start the model with `input 100` (features per step) or `input ids`"
            raise mistake("missing", f"`{name.text}` does not start with its input", name.span, help)
        ids = isinstance(body[0].size, syntax.Name) and body[0].size.text == "ids"
        source = ir.Input((), 1 if ids else self.scope.size(body[0].size), ids)
        self.ends[source] = ((source.width, False),)
        time_major = len(body) > 1 and isinstance(body[1], syntax.TimeMajor)
        outputs, states, is_tuple = self._body(body[1 + time_major :], (source,), _Place())
        self.report.finish()
        if not self.layers:
            raise mistake("missing", f"`{name.text}` has no layers", name.span, "add one, such as `gru(64)`")
        state = _state_of(states, is_tuple)
        layers, state = tuple(self.layers), Group(()) if state is None else state
        return Network(name.text, name.span.source, options, time_major, source, layers, outputs, self.per_step, state)

    def _body(self, body: syntax.Body, flow: _Flow, place: _Place) -> tuple[_Flow, list[StateTree], bool]:
        """The body's output, its entries' states, and whether it has a `repeat`."""
        states = []
        for position, (layer, label) in enumerate(self._spliced(body, place)):
            name = label or (str(position) if place.path else f"layers.{position}")
            before, flow = flow, ()
            with self.report.collecting():
                flow, state = self._layer(layer, before, place.inside(name))
                states += [] if state is None else [state]
        return flow, states, any(isinstance(entry, syntax.Layer) and _kind(entry) == "repeat" for entry in body)

    def _spliced(self, body: syntax.Body, place: _Place) -> list[tuple[syntax.Layer, str]]:
        """The body's layers with repeats written out, each with its label. Repeated labels are numbered."""
        owners: dict[str, syntax.Name] = {}
        uses: Counter[str] = Counter()
        entries = []
        for layer, label, repeated in self._unrolled(body, None, False):
            if not label:
                entries.append((layer, ""))
                continue
            check_attribute(label, frozenset() if place.path else MODEL_ATTRIBUTES)
            if "." in label.text:
                raise mistake("reserved-name", "a label has no `.`", label.span, "use `_` instead")
            if owners.setdefault(label.text, label) is not label:
                raise mistake("duplicate", f"the label `{label.text}` is used twice", label.span, "rename one")
            entries.append((layer, f"{label.text}.{uses[label.text]}" if repeated else label.text))
            uses[label.text] += 1
        return entries

    def _unrolled(
        self, body: syntax.Body, label: syntax.Name | None, repeated: bool
    ) -> Iterator[tuple[syntax.Layer, syntax.Name | None, bool]]:
        for entry in body:
            if not isinstance(entry, syntax.Layer):
                help = "a model starts with one `input`, which `time_major` may follow"
                raise mistake("misplaced", f"`{entry.span.text}` cannot stand here", entry.span, help)
            self._count(1, entry.span)
            if _kind(entry) != "repeat":
                yield entry, entry.label or label, repeated
                continue
            count = self.scope.size(bind_arguments(entry.call, ["n"])["n"], least=0)
            inner = _block_of(entry)
            for _ in range(count):
                self._count(not inner, entry.span)
                yield from self._unrolled(inner, entry.label or label, True)

    def _count(self, entries: int, span: Span) -> None:
        self.entries += entries
        if self.entries > MAX_LAYERS:
            raise mistake("limit", f"the model has more than {MAX_LAYERS:,} layers", span, "repeat less")

    def _layer(self, layer: syntax.Layer, flow: _Flow, place: _Place) -> tuple[_Flow, StateTree | None]:
        kind, span = _kind(layer), layer.call.function.span
        if kind in ("forward", "backward") and layer.body is not None:
            help = "write `bidirectional { forward { ... } backward { ... } }`, or `reverse { ... }` for one direction"
            raise mistake("misplaced", f"`{kind}` cannot stand here", span, help)
        if kind not in self.definitions and kind not in _BLOCKS + _STATELESS:
            help = suggest(kind, [*self.definitions, *_BLOCKS, *_STATELESS])
            raise mistake("unknown-name", f"there is no cell or layer `{kind}`", span, help)
        if kind in _BLOCKS:
            return self._block(layer, flow, place)
        if layer.body is not None:
            raise mistake("misplaced", f"`{kind}` takes no block", span, "put layers in a `stack { ... }`")
        source = self._joined(flow)
        if (isinstance(source, ir.Input) and source.ids) != (kind == "embedding"):
            wanted, help = ("token ids", "put it right after `input ids`")
            if kind != "embedding":
                wanted, help = ("vectors, not token ids", "put `embedding(vocab, size)` before it")
            raise mistake("type", f"`{kind}` takes {wanted}", span, help)
        if not self.per_step and kind not in ("dense", "dropout", "softmax"):
            raise mistake("misplaced", f"`{kind}` needs a sequence, but it follows `last`", span, "move `last` down")
        if kind in _STATELESS:
            return (self._stateless(layer.call, source, place),), None
        cell = self._cell(layer.call, source.width)
        scan = ir.Scan((source,), cell.output_width, place.path, cell.weights, cell, place.backward)
        return (self._weighted(scan, layer.span, place.backward),), cell.state

    def _block(self, layer: syntax.Layer, flow: _Flow, place: _Place) -> tuple[_Flow, StateTree | None]:
        kind, body = _kind(layer), _block_of(layer)
        if kind == "bidirectional":
            return self._bidirectional(layer, flow, place)
        bind_arguments(layer.call, [])
        if kind == "residual":
            flow, place = (self._joined(flow),) if flow else (), replace(place, branched=True)
        result, states, is_tuple = self._body(body, flow, replace(place, backward=place.backward ^ (kind == "reverse")))
        if kind == "residual":
            total = self._sum(self._joined(flow), self._joined(result), layer, "input", "output")
            result = (self._add(ir.ZeroPadding((total,), total.width), self.ends[total]) if states else total,)
        return result, _state_of(states, is_tuple or kind == "stack")

    def _bidirectional(self, layer: syntax.Layer, flow: _Flow, place: _Place) -> tuple[_Flow, StateTree | None]:
        merge = bind_arguments(layer.call, ["merge"], optional=["merge"]).get("merge")
        if merge and not (isinstance(merge, syntax.Name) and merge.text in ("concat", "sum", "none")):
            help = suggest(merge.span.text, ["concat", "sum", "none"])
            raise mistake("argument", f"the directions cannot be merged by `{merge.span.text}`", merge.span, help)
        body = _block_of(layer)
        sides = {_kind(entry): entry for entry in body if isinstance(entry, syntax.Layer) and not entry.label}
        bodies = [body, body]
        if len(body) == 2 and sides.keys() == {"forward", "backward"}:
            for side in sides.values():
                bind_arguments(side.call, [])
            bodies = [_block_of(sides["forward"]), _block_of(sides["backward"])]
        flow = (self._joined(flow),) if flow else ()
        flows, states = [], []
        for name, flip, inner in zip(("fw", "bw"), (False, True), bodies, strict=True):
            side_place = replace(place.inside(name), backward=place.backward ^ flip, branched=True)
            result, side_states, is_tuple = self._body(inner, flow, side_place)
            flows.append(result)
            states.append(_state_of(side_states, is_tuple))
        forward, backward = map(self._joined, flows)
        if states[0] is None or states[1] is None:
            raise mistake("missing", "each direction needs a cell", layer.span, "add one, such as `gru(64)`")
        pair: _Flow = forward, backward
        if isinstance(merge, syntax.Name) and merge.text == "concat":
            pair = (self._joined(pair),)
        elif isinstance(merge, syntax.Name) and merge.text == "sum":
            pair = (self._sum(forward, backward, layer, "forward output", "backward output"),)
        return pair, Group((states[0], states[1]))

    def _stateless(self, call: syntax.Call, source: ir.Layer, place: _Place) -> ir.Layer:
        kind, backward = call.function.text, all(backward for _, backward in self.ends[source])
        if kind == "embedding":
            bound = bind_arguments(call, ["vocab", "size"])
            vocab, width = self.scope.size(bound["vocab"]), self.scope.size(bound["size"])
            table = Weight("embedding", (vocab, width), "glorot_uniform")
            return self._weighted(ir.Embedding((source,), width, place.path, (table,)), call.span, False)
        if kind == "dense":
            bound = bind_arguments(call, ["units", "activation", "use_bias"], optional=["activation", "use_bias"])
            width = self.scope.size(bound["units"])
            activation = self.scope.activation(bound["activation"]) if "activation" in bound else "identity"
            weights = [Weight("kernel", (source.width, width), "glorot_uniform")]
            if "use_bias" not in bound or self.scope.flag(bound["use_bias"]):
                weights.append(Weight("bias", (width,), "constant"))
            return self._weighted(
                ir.Dense((source,), width, place.path, tuple(weights), activation), call.span, backward
            )
        if kind == "dropout":
            p = self.scope.chance(bind_arguments(call, ["p"])["p"])
            dropped = self._add(ir.Dropout((source,), source.width, p), self.ends[source])
            if source in self.summed_directions:
                self.summed_directions.add(dropped)
            return dropped
        bind_arguments(call, [])
        if kind == "softmax":
            return self._add(ir.Softmax((source,), source.width), ((source.width, backward),))
        if place.branched:
            raise mistake("misplaced", "`last` cannot stand inside this block", call.span, "put it after the block")
        self.per_step = False
        return self._last(source)

    def _last(self, source: ir.Layer) -> ir.Layer:
        ends = self.ends[source]
        if source in self.summed_directions:
            return self._add(replace(source, sources=tuple(map(self._last, source.sources))), ends)
        return self._add(ir.Last((source,), source.width, ends), ends)

    def _cell(self, call: syntax.Call, input_width: int) -> Cell:
        definition = self.definitions[call.function.text]
        optional = [name.text for name, default in definition.options if default]
        bound = bind_arguments(call, [name.text for name, _ in definition.options], optional)
        given = {name: self.scope.option(expression) for name, expression in bound.items()}
        key = (call.function.text, input_width, *((name, spell(value)) for name, value in given.items()))
        if key not in self.cells:
            try:
                self.cells[key] = check_cell(definition, given, input_width)
            except Mistakes as error:
                if definition.name.span.source is call.span.source:
                    raise
                # A built-in cell is right, so the mistake is in the call.
                first = error.diagnostics[0]
                span = bound[first.span.text].span if first.span.text in bound else call.span
                raise mistake(first.code, f"in `{call.function.text}`, {first.message}", span, first.help) from None
        return self.cells[key]

    def _joined(self, flow: _Flow) -> ir.Layer:
        if not flow:
            raise Mistakes()  # an earlier layer is broken
        if len(flow) == 1:
            return flow[0]
        ends = tuple(end for part in flow for end in self.ends[part])
        return self._add(ir.Join(flow, sum(part.width for part in flow)), ends)

    def _sum(self, first: ir.Layer, second: ir.Layer, layer: syntax.Layer, *names: str) -> ir.Layer:
        if isinstance(first, ir.Input) and first.ids:
            raise mistake("type", "token ids cannot be added", layer.span, "put `embedding(vocab, size)` before it")
        if first.width != second.width:
            message = f"the {names[0]} has size {first.width}, but the {names[1]} has size {second.width}"
            raise mistake("shape-mismatch", message, layer.span, "they are added, so give them one size")
        total = self._add(ir.Add((first, second), first.width), self.ends[second])
        if _kind(layer) == "bidirectional":
            self.summed_directions.add(total)
            self.ends[total] = self.ends[first]
        return total

    def _weighted(self, layer: ir.Weighted, span: Span, backward: bool) -> ir.Layer:
        self.parameters += sum(weight.size for weight in layer.weights)
        if self.parameters > MAX_PARAMETERS:
            raise mistake("limit", f"the model has more than {MAX_PARAMETERS:,} parameters", span, "make it smaller")
        return self._add(layer, ((layer.width, backward),))

    def _add(self, layer: _L, ends: tuple[tuple[int, bool], ...]) -> _L:
        self.layers.append(layer)
        self.ends[layer] = ends
        return layer


def _kind(layer: syntax.Layer) -> str:
    return layer.call.function.text


def _block_of(layer: syntax.Layer) -> syntax.Body:
    if layer.body is None:
        help = f"write `{layer.span.text} {{` on one line, then its layers and `}}`"
        raise mistake("missing", f"`{_kind(layer)}` needs a block", layer.span, help)
    return layer.body


def _state_of(states: list[StateTree], is_tuple: bool) -> StateTree | None:
    if is_tuple or len(states) > 1:
        return Group(tuple(states))
    return states[0] if states else None
