"""Runs `.rnn` files as tests. Each carries its expectation in comments:

# RUN: explain --batch 8     the command whose output is checked; the default is `explain`
# AFTER: hoist               check the IR after this pass instead; add `masked` or `training` for those variants
# CHECK: text                a later line of the output holds this text
# CHECK-NOT: text            no line does, between the matches of the CHECKs around it
...  # ERROR: code           this line gets this diagnostic, and no other line gets one
"""

import io
import re
import shlex
from contextlib import redirect_stdout

import pytest

from rnnc.cli import app
from rnnc.ir.printer import format_program, format_step
from rnnc.ir.step import Step
from rnnc.language import check, read_source
from rnnc.language.diagnostics import Mistakes
from rnnc.listing import Setting
from rnnc.passes import lower


class SpecFile(pytest.File):
    def collect(self):
        yield SpecItem.from_parent(self, name=self.path.stem)


class SpecItem(pytest.Item):
    def runtest(self):
        lines = read_source(self.path).text.split("\n")
        found = [(number, re.search(r"# ([A-Z-]+): (.*)", line)) for number, line in enumerate(lines, 1)]
        directives = [(number, match[1], match[2].strip()) for number, match in found if match]
        kinds = {kind for _, kind, _ in directives}
        assert kinds <= {"RUN", "AFTER", "CHECK", "CHECK-NOT", "ERROR"}, f"unknown directive in {kinds}"
        assert kinds & {"CHECK", "CHECK-NOT", "ERROR"}, "the file expects nothing"
        settings = {kind: text for _, kind, text in directives}
        try:
            output, errors = self.output(settings), []
        except Mistakes as error:
            output, errors = str(error), [(d.span.line, d.code) for d in error.diagnostics]
        assert errors == [(number, text) for number, kind, text in directives if kind == "ERROR"], f"{errors}\n{output}"
        # A diagnostic quotes its line, directive and all.
        match_in_order(re.sub(r"# ERROR.*", "", output), [(k, text) for _, k, text in directives if "CHECK" in k])

    def output(self, settings):
        if "AFTER" not in settings:
            with redirect_stdout(io.StringIO()) as printed:
                app([*shlex.split(settings.get("RUN", "explain")), str(self.path)], standalone_mode=False)
            return printed.getvalue()
        name, *flags = settings["AFTER"].split()
        scan, stages = check(read_source(self.path)).scans[0], {}
        lower(scan.cell.step, Setting(**dict.fromkeys(flags, True)).variant(scan), stages.__setitem__)
        return format_step(stages[name]) if isinstance(stages[name], Step) else format_program(stages[name])

    def repr_failure(self, excinfo, style=None):
        return str(excinfo.value) if excinfo.errisinstance(AssertionError) else super().repr_failure(excinfo)

    def reportinfo(self):
        return self.path, 0, self.name


def match_in_order(output, checks):
    lines, position, forbidden = output.split("\n"), 0, []
    for kind, text in [*checks, ("CHECK", None)]:
        if kind == "CHECK-NOT":
            forbidden.append(text)
            continue
        matches = (n for n in range(position, len(lines)) if text in lines[n])
        stop = len(lines) if text is None else next(matches, None)
        assert stop is not None, f"no `{text}` from line {position + 1} on, in:\n{output}"
        for word in forbidden:
            assert not any(word in line for line in lines[position:stop]), f"`{word}` should be absent, in:\n{output}"
        position, forbidden = stop + 1, []
