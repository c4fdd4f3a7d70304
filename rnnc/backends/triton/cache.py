"""Triton's cache of binaries, made to survive damage and a home folder that cannot be written."""

import atexit
import hashlib
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from triton import knobs
from triton.runtime.cache import FileCacheManager

_lock = threading.RLock()


@cache
def ensure_writable() -> None:
    """Triton cannot even start without somewhere to write, so a folder for this process is better for all its users."""
    try:
        Path(knobs.cache.dir).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=knobs.cache.dir).close()
    except OSError:
        knobs.cache.dir = tempfile.mkdtemp(prefix="rnnc-")
        atexit.register(shutil.rmtree, knobs.cache.dir, ignore_errors=True)


def _digest(group: dict[str, str]) -> str:
    return hashlib.sha256(b"".join(Path(group[name]).read_bytes() for name in sorted(group))).hexdigest()


class _Checksummed(FileCacheManager):  # type: ignore[misc]
    """An entry that does not match its checksum counts as absent, and is built again."""

    def put_group(self, filename: str, group: dict[str, str]) -> str:
        self.put(_digest(group), f"{filename}.sha256")
        return str(super().put_group(filename, group))

    def get_group(self, filename: str) -> dict[str, str] | None:
        try:
            group: dict[str, str] | None = super().get_group(filename)
            return group if group and Path(self.cache_dir, f"{filename}.sha256").read_text() == _digest(group) else None
        except (OSError, ValueError):
            return None


@contextmanager
def checked_cache() -> Iterator[None]:
    """For what Triton compiles inside the block, unless the user has a cache manager of their own."""
    ensure_writable()
    with _lock, knobs.cache.scope():
        knobs.cache.manager_class = knobs.cache.manager_class or _Checksummed
        yield
