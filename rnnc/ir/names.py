"""Identifiers for printed IR and generated code."""

import builtins
import keyword
import re
from collections import Counter
from collections.abc import Iterable


def identifier(hint: str) -> str:
    stem = re.sub(r"[^A-Za-z0-9]+", "_", hint.replace("'", "_next")).strip("_")[:40]
    return stem if stem[:1].isalpha() else f"v{stem}"


class Names:
    """Hands out distinct ASCII identifiers that resemble the spec's names but can never mean anything else."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = {*keyword.kwlist, *dir(builtins), *reserved}
        self._uses: Counter[str] = Counter()

    def fresh(self, hint: str) -> str:
        name = stem = identifier(hint)
        while name in self._taken:
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem]}"
        self._taken.add(name)
        return name
