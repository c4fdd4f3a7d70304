"""Checking a cell: its statements, with options and input width given, become a Step."""

import keyword
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate, pairwise

from rnnc.errors import suggest
from rnnc.ir.graph import Graph, Node, Type
from rnnc.ir.network import Cell, Group, OptionValue, StateTree
from rnnc.ir.ops import FUNCTIONS
from rnnc.ir.source import Span
from rnnc.ir.step import INPUT, OUTPUT, State, Step, state_key
from rnnc.language import syntax
from rnnc.language.builtins import builtin_source
from rnnc.language.diagnostics import Mistakes, Report, mistake
from rnnc.language.expressions import LITERALS, Scope, Value, as_rows, spell
from rnnc.language.noise import Noises
from rnnc.language.weights import Weights


def check_cell(definition: syntax.CellDefinition, given: Mapping[str, OptionValue], input_width: int) -> Cell:
    return _CellScope(definition, given, input_width).check()


class _CellScope(Scope):
    def __init__(self, definition: syntax.CellDefinition, given: Mapping[str, OptionValue], input_width: int) -> None:
        super().__init__()
        self.definition, self.given = definition, given
        self.graph, self.report = Graph(), Report()
        self.values["input"] = input_width
        self.values["x"] = self.input = self.graph.leaf("sequence", INPUT, Type((input_width,), per_row=True))
        self.options = self.bind_options(definition, given)
        self.states: dict[str, tuple[syntax.Name, Node]] = {}
        self.next_states: dict[str, tuple[Node, Span]] = {}
        self.structure: list[StateTree] = []
        self.weights = Weights(self, self.graph, definition.options[0][0] if definition.options else None)
        self.noises = Noises(self, self.graph)
        self.functions = self.weights.functions | self.noises.functions
        self.output: Node | None = None

    def check(self) -> Cell:
        name = self.definition.name
        self._block(self.definition.block)
        self.report.finish()
        if not self.states:
            raise mistake("missing", f"`{name.text}` has no state", name.span, "add a line such as `state h: 64`")
        states = []
        for field, value in self.states.values():
            with self.report.collecting():
                states.append(State(value, self._last_binding(field, value.type.width)))
        self.report.finish()
        if self.output is None:
            raise mistake("missing", f"`{name.text}` has no output", name.span, "add a line such as `output h'`")
        arguments = [
            spell(value) if position == 0 else f"{option} = {spell(value)}"
            for position, (option, value) in enumerate(self.options.items())
            if option in self.given
        ]
        return Cell(
            name.text,
            f"{name.text}({', '.join(arguments)})",
            self.options,
            name.span.source is builtin_source(),
            self.input,
            Step(tuple(states), {OUTPUT: self.output}),
            self.structure[0] if len(self.structure) == 1 else Group(tuple(self.structure)),
            tuple(self.weights.declared.values()),
            tuple(self.noises.declared),
        )

    def _last_binding(self, state: syntax.Name, width: int) -> Node:
        """The next value of a state. Earlier bindings of `h'` may have other sizes, as before a projection."""
        name = f"{state.text}'"
        if name not in self.next_states:
            help = f"add a line `{name} = ...`"
            raise mistake("missing", f"the state `{state.text}` gets no next value", state.span, help)
        value, span = self.next_states[name]
        if value.type.width != width:
            message = f"`{name}` has size {value.type.width}, but the state `{state.text}` has size {width}"
            raise mistake("shape-mismatch", message, span, f"give it size {width}, or change `state {state.text}`")
        return value

    def _block(self, block: syntax.Block) -> None:
        for statement in block:
            self.graph.origin = statement.span
            self.weights.offer_name(None)
            with self.report.collecting():
                try:
                    self._statement(statement)
                except Mistakes:
                    self.broken.update(_defined_by(statement))
                    raise

    def _statement(self, statement: syntax.Statement) -> None:
        match statement:
            case syntax.StateDeclaration():
                self._state(statement)
            case syntax.Param():
                self.weights.param(statement)
            case syntax.Assign():
                self._assign(statement)
            case syntax.Output():
                if self.output:
                    raise mistake("duplicate", "a cell has one output", statement.span, "join them: `output [a, b]`")
                self.output = as_rows(self.evaluate(statement.value), statement.value.span, self.graph)
            case syntax.Conditional():
                taken = (block for condition, block in statement.branches if self.flag(condition))
                self._block(next(taken, statement.otherwise))

    def _state(self, statement: syntax.StateDeclaration) -> None:
        widths = [self.size(size) for _, size in statement.fields]
        for (name, _), width in zip(statement.fields, widths, strict=True):
            if name.text.endswith("'"):
                help = "declare `state h: ...`, then give its next value with `h' = ...`"
                raise mistake("state", "the name of a state has no `'`", name.span, help)
            value = self.graph.leaf("state", state_key(len(self.states)), Type((width,), per_row=True), name.text)
            self.declare(name, value)
            self.states[name.text] = name, value
        if not statement.tuple_name:
            self.structure += widths
            return
        fields = tuple(name.text for name, _ in statement.fields)
        for name in (statement.tuple_name, *(name for name, _ in statement.fields)):
            if not name.text.isidentifier() or keyword.iskeyword(name.text) or name.text.startswith("_"):
                message = f"`{name.text}` cannot name a Python tuple or its field"
                raise mistake("reserved-name", message, name.span, "choose another name")
        if statement.tuple_name.text == "LSTMStateTuple" and fields != ("c", "h"):
            help = "name the fields `c` and `h` in that order, or give the tuple another name"
            raise mistake("state", "an LSTMStateTuple is `(c, h)`", statement.tuple_name.span, help)
        self.structure.append(Group(tuple(widths), statement.tuple_name.text, fields))

    def _assign(self, statement: syntax.Assign) -> None:
        targets, expression = statement.targets, statement.value
        if len(targets) == 1:
            self.weights.offer_name(replace(targets[0], text=targets[0].text.removesuffix("'")))
        if isinstance(expression, syntax.Call) and expression.function.text == "split":
            values: list[Value] = [*self._split(expression, len(targets))]
        elif len(targets) == 1:
            values = [self.evaluate(expression)]
        else:
            raise mistake("type", "several names are given one value", expression.span, "cut it with `split(...)`")
        for target, value in zip(targets, values, strict=True):
            if target.text in LITERALS:
                raise mistake("reserved-name", f"`{target.text}` cannot be set", target.span, "choose another name")
            if target.text.endswith("'"):
                value = self._next_state(target, value, expression.span)
                self.next_states[target.text] = value, expression.span
            self.values[target.text] = value.named(target.text) if isinstance(value, Node) else value
            self.broken.discard(target.text)

    def _next_state(self, target: syntax.Name, value: Value, span: Span) -> Node:
        state = target.text[:-1]
        if state not in self.states:
            if state in self.broken:
                raise Mistakes()
            help = f"declare it above with `state {state}: ...`, or drop the `'`"
            raise mistake("state", f"`{target.text}` is a next state, but `{state}` is no state", target.span, help)
        return as_rows(value, span, self.graph, self.states[state][1].type.width)

    def _split(self, call: syntax.Call, count: int) -> list[Node]:
        usage = "write `a, b = split(v)` for equal parts, or `a, b = split(v, 6, 30)`"
        if not call.arguments or any(argument.keyword for argument in call.arguments):
            raise mistake("argument", "`split` takes a vector and then sizes", call.span, usage)
        first, *rest = (argument.value for argument in call.arguments)
        whole, sizes = self.vector(first), [self.size(size) for size in rest]
        width = whole.type.width
        if sizes and len(sizes) != count:
            raise mistake(
                "argument", f"the sizes ({len(sizes)}) and names ({count}) differ in number", call.span, usage
            )
        if sum(sizes := sizes or [width // count] * count) != width:
            parts = f"parts that add up to {sum(sizes)}" if rest else f"{count} equal parts"
            message = f"`{first.span.text}` has size {width}, which does not split into {parts}"
            raise mistake("shape-mismatch", message, call.span, usage)
        return [whole.slice(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]

    def call(self, call: syntax.Call) -> Value:
        if call.function.text == "split":
            help = "give it a line of its own: `a, b = split(v)`"
            raise mistake("type", "`split` gives several values", call.span, help)
        function = self.functions.get(call.function.text)
        return function(call) if function else super().call(call)

    def unknown(self, name: syntax.Name) -> Mistakes:
        if name.text.endswith("'") and name.text[:-1] in self.states:
            help = f"set `{name.text} = ...` first, or use `{name.text[:-1]}` for the previous value"
        else:
            help = suggest(name.text, [*self.values, *LITERALS, *FUNCTIONS, *self.functions, "split"])
        return mistake("unknown-name", f"`{name.text}` is not defined", name.span, help)


def _defined_by(statement: syntax.Statement) -> list[str]:
    match statement:
        case syntax.StateDeclaration():
            return [name.text for name, _ in statement.fields]
        case syntax.Param():
            return [statement.name.text]
        case syntax.Assign():
            return [target.text for target in statement.targets]
        case syntax.Conditional():
            blocks = [*(block for _, block in statement.branches), statement.otherwise]
            return [name for block in blocks for inner in block for name in _defined_by(inner)]
        case _:
            return []
