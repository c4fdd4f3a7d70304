"""Text to syntax tree."""

import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from importlib.resources import files
from typing import Any

from lark import Lark, Token, UnexpectedCharacters, UnexpectedToken
from lark.visitors import Transformer_NonRecursive, v_args

from rnnc.errors import SpecError
from rnnc.ir.source import Source, Span
from rnnc.language import syntax
from rnnc.language.diagnostics import Mistakes, mistake
from rnnc.language.limits import MAX_CHARACTERS, MAX_NESTING

_CLOSER = {"(": ")", "[": "]", "{": "}"}
_DESCRIPTIONS = {"NAME": "a name", "NUMBER": "a number", "_NL": "the end of the line", "$END": "the end of the file"}
_OPERATORS = {"OR", "AND", "COMPARE", "PLUS", "MINUS", "TIMES", "DIVIDE", "MATMUL"}
_APOSTROPHES = dict.fromkeys("\u2018\u2019\u2032\u00b4`", "'")


class _TooDeep(Exception):
    pass


class _Brackets:
    """Drops the line ends inside ( ) and [ ], and stops at brackets that nest too deeply."""

    always_accept = ("_NL",)

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        opened: list[Token] = []
        for token in stream:
            if token in _CLOSER:
                opened.append(token)
                if len(opened) > MAX_NESTING:
                    raise _TooDeep(token)
            elif opened and token in _CLOSER.values():
                opened.pop()
            if token.type != "_NL" or not opened or opened[-1] == "{":
                yield token


@cache
def _parser() -> Lark:
    grammar = (files("rnnc.grammar") / "rnn.lark").read_text(encoding="utf-8")
    return Lark(grammar, parser="lalr", postlex=_Brackets(), propagate_positions=True)


def parse(source: Source) -> syntax.File:
    if len(source.text) > MAX_CHARACTERS:
        raise SpecError(f"{source.name} is too long for a spec: the limit is {MAX_CHARACTERS:,} characters")
    try:
        tree = _parser().parse(source.text)
    except (UnexpectedCharacters, UnexpectedToken) as error:
        raise _syntax_error(source, error) from None
    except _TooDeep as error:
        message = f"brackets nest more than {MAX_NESTING} deep"
        raise mistake("limit", message, _span(source, error.args[0]), "name an inner part first") from None
    file = syntax.File({}, {})
    for definition in _Builder(source).transform(tree):
        known: dict[str, Any] = file.cells if isinstance(definition, syntax.CellDefinition) else file.models
        name = definition.name
        if known.setdefault(name.text, definition) is not definition:
            first = known[name.text].name.span.line
            raise mistake("duplicate", f"`{name.text}` is already defined on line {first}", name.span, "rename one")
    return file


def _span(source: Source, token: Token) -> Span:
    return Span(source, token.start_pos or 0, token.end_pos or 0)


def _syntax_error(source: Source, error: UnexpectedCharacters | UnexpectedToken) -> Mistakes:
    if isinstance(error, UnexpectedCharacters):
        return _bad_character(Span(source, error.pos_in_stream or 0, (error.pos_in_stream or 0) + 1), error.char)
    token, span = error.token, _span(source, error.token)
    found = _DESCRIPTIONS[token.type] if token.type in ("_NL", "$END") else f"`{span.text}`"
    accepted = set(error.accepts or error.expected)
    # An unclosed bracket swallows line ends, so the parser fails lines later. Point at the bracket instead.
    bracket = _unclosed(source, len(source.text) if token.type == "$END" else span.start)
    if bracket and (token.type == "$END" or (bracket.text != "{" and bracket.line < span.line)):
        help = f"add `{_CLOSER[bracket.text]}` or a missing `,` before {found} on line {span.line}"
        return mistake("syntax", f"this `{bracket.text}` is not closed", bracket, help)
    choices = set()
    if accepted >= _OPERATORS - {"COMPARE"}:
        accepted -= _OPERATORS | {"LPAR"}
        choices.add("an operator")
    elif "NUMBER" in accepted:
        accepted -= {"NUMBER", "NAME", "LPAR", "LSQB", "PLUS", "MINUS", "NOT"}
        choices.add("a value")
    for name in accepted:
        choices.add(_DESCRIPTIONS.get(name) or f"`{'else' if name == '_ELSE' else _spelling(name)}`")
    return mistake("syntax", f"did not expect {found} here", span, f"expected {' or '.join(sorted(choices))}")


def _spelling(terminal: str) -> str:
    return _parser().get_terminal(terminal).pattern.value


def _unclosed(source: Source, stop: int) -> Span | None:
    """The innermost bracket that is still open at `stop`."""
    opened, in_comment = [], False
    for position, character in enumerate(source.text[:stop]):
        in_comment = character == "#" or (in_comment and character != "\n")
        if not in_comment and character in _CLOSER:
            opened.append(position)
        elif not in_comment and opened and character in _CLOSER.values():
            opened.pop()
    return Span(source, opened[-1], opened[-1] + 1) if opened else None


def _bad_character(span: Span, character: str) -> Mistakes:
    plain = _APOSTROPHES.get(character) or unicodedata.normalize("NFKC", character)
    if plain != character and plain.isascii() and plain.isprintable():
        help = f"write the plain `{plain}`"
    else:
        help = "remove it. Statements end with their line, comments start with `#`, and names take no quotes"
    name = f"U+{ord(character):04X} {unicodedata.name(character, '')}".rstrip()
    return mistake("syntax", f"the character `{span.text}` ({name}) has no meaning here", span, help)


@v_args(meta=True)
class _Builder(Transformer_NonRecursive[Token, list[syntax.Definition]]):
    """One method for each rule of the grammar."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        self._source = source

    def _at(self, meta: Any) -> Span:
        return Span(self._source, meta.start_pos, meta.end_pos)

    @v_args(meta=False)
    def NAME(self, token: Token) -> syntax.Name:
        return syntax.Name(_span(self._source, token), str(token))

    def start(self, meta: Any, children: list[Any]) -> tuple[Any, ...]:
        return tuple(children)

    options = option = block = body = field = start

    def cell(self, meta: Any, children: list[Any]) -> syntax.CellDefinition:
        return syntax.CellDefinition(*children)

    def model(self, meta: Any, children: list[Any]) -> syntax.ModelDefinition:
        return syntax.ModelDefinition(*children)

    def state(self, meta: Any, children: list[Any]) -> syntax.StateDeclaration:
        return syntax.StateDeclaration(self._at(meta), None, tuple(children))

    def named_state(self, meta: Any, children: list[Any]) -> syntax.StateDeclaration:
        return syntax.StateDeclaration(self._at(meta), children[0], tuple(children[1:]))

    def param(self, meta: Any, children: list[Any]) -> syntax.Param:
        return syntax.Param(self._at(meta), *children)

    def assign(self, meta: Any, children: list[Any]) -> syntax.Assign:
        return syntax.Assign(self._at(meta), tuple(children[:-1]), children[-1])

    def output(self, meta: Any, children: list[Any]) -> syntax.Output:
        return syntax.Output(self._at(meta), *children)

    def conditional(self, meta: Any, children: list[Any]) -> syntax.Conditional:
        *pairs, otherwise = children
        return syntax.Conditional(self._at(meta), tuple(zip(pairs[::2], pairs[1::2], strict=True)), otherwise or ())

    def input(self, meta: Any, children: list[Any]) -> syntax.InputDeclaration:
        return syntax.InputDeclaration(self._at(meta), *children)

    def time_major(self, meta: Any, children: list[Any]) -> syntax.TimeMajor:
        return syntax.TimeMajor(self._at(meta))

    def layer(self, meta: Any, children: list[Any]) -> syntax.Layer:
        label, name, arguments, body = children
        call = self.call(meta, [name, arguments]) if arguments else syntax.Call(name.span, name, ())
        return syntax.Layer(call.span, label, call, body)

    def chain(self, meta: Any, children: list[Any]) -> Any:
        rest = tuple(zip(map(str, children[1::2]), children[2::2], strict=True))
        return syntax.Chain(self._at(meta), children[0], rest) if rest else children[0]

    def unary(self, meta: Any, children: list[Any]) -> syntax.Unary:
        return syntax.Unary(self._at(meta), str(children[0]), children[1])

    def number(self, meta: Any, children: list[Any]) -> syntax.Number:
        text = children[0]
        return syntax.Number(self._at(meta), int(text) if text.isdigit() and len(text) < 40 else float(text))

    def name(self, meta: Any, children: list[Any]) -> Any:
        return children[0]

    def call(self, meta: Any, children: list[Any]) -> syntax.Call:
        name, (stop, arguments) = children
        return syntax.Call(replace(name.span, stop=stop), name, arguments)

    def group(self, meta: Any, children: list[Any]) -> Any:
        return replace(children[0], span=self._at(meta))

    def join(self, meta: Any, children: list[Any]) -> syntax.Join:
        return syntax.Join(self._at(meta), tuple(children))

    def arguments(self, meta: Any, children: list[Any]) -> tuple[int, tuple[syntax.Argument, ...]]:
        return meta.end_pos, tuple(children)

    def argument(self, meta: Any, children: list[Any]) -> syntax.Argument:
        return syntax.Argument(self._at(meta), *children)
