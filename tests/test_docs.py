"""The docs' code blocks run, and their links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from support import ROOT

import rnnc

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, cli, tmp_path):
    text = page.read_text(encoding="utf-8")
    shutil.copytree(ROOT / "specs", tmp_path / "specs")
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    for language, name, code in re.findall(r"```(\w+)(?: file=(\S+))?\n(.*?)```", text, re.DOTALL):
        if language == "rnn":
            assert rnnc.compile(code).output_size
            Path(name or "unnamed.rnn").write_text(code, encoding="utf-8")
        elif language == "python":
            exec(code, {})
        else:
            for command in re.findall(r"(?:^|&& )rnnc ([^&\n]*)", code, re.MULTILINE):
                assert cli(*shlex.split(command, comments=True))
