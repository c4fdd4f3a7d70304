"""PTX text as a list of instructions."""

import re
from typing import NamedTuple


class Instruction(NamedTuple):
    guard: str
    """A predicate, with `!` before it if it is negated, or nothing."""
    name: str
    options: list[str]
    operands: list
    """A register's name, a number, a list of those, or an address as (register, offset)."""


def parse(text):
    text = re.sub(r"//.*|\.loc\s.*", "", text.split(".section")[0].split(".file")[0])
    instructions, labels, branches, tables = [], {}, [], []
    for statement in text[text.index("{", text.index(".entry")) :].split(";"):
        found = re.fullmatch(r"((?:[\s{}]|[\w$]+:(?!:))*)(?:@(\S+)\s+)?(\S*)(.*)", statement, re.DOTALL)
        labels |= dict.fromkeys(re.findall(r"([\w$]+):", found[1]), len(instructions))
        name, *options = found[3].replace("::cta", "").split(".")
        if name:
            operands = [*map(_operand, re.findall(r"\{.*?\}|\[.*?\]|[^\s,]+", found[4]))]
            instructions.append(Instruction(found[2] or "", name, options, operands))
        if options == ["branchtargets"]:  # each `brx` follows its table
            tables.append(re.findall(r"[\w$]+", found[4]))
        if name == "brx":
            operands[1] = tables[-1]
        if name == "bra":  # inline assembly repeats its labels, and only jumps backward
            branches.append((operands, labels.get(operands[0])))
    for operands, earlier in branches:
        operands[0] = labels[operands[0]] if earlier is None else earlier
    for table in tables:
        table[:] = map(labels.get, table)
    return instructions


def _operand(text):
    if text[0] == "{":
        return [_operand(part.strip()) for part in text[1:-1].split(",")]
    if text[0] == "[":
        base, _, offset = text[1:-1].partition("+")
        return _operand(base.strip()), int(offset or 0)
    if re.match(r"-?\d", text):
        return int(text.replace("0f", "0x", text.startswith("0f")).rstrip("U"), 0)
    return text
