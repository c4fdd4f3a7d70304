"""What measured searches found, kept beside Triton's binaries. An entry only picks among the planner's plans."""

import hashlib
from pathlib import Path

import triton

from rnnc.backends.triton.emit import Kernel
from rnnc.errors import FileError
from rnnc.passes.plan import Device

CANDIDATES = 12


def _path(default: Kernel, batch: int, device: Device) -> Path:
    key = repr((default.source, batch, device, triton.__version__))
    return Path(triton.knobs.cache.dir, "rnnc-tunings", hashlib.sha256(key.encode()).hexdigest())


def tuned_rank(default: Kernel, batch: int, device: Device) -> int:
    """Which of the plans, in the cost model's order, ran fastest. 0 if nobody measured."""
    try:
        return int(_path(default, batch, device).read_bytes()) % CANDIDATES
    except (OSError, ValueError):
        return 0


def remember(default: Kernel, batch: int, device: Device, rank: int) -> None:
    path = _path(default, batch, device)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(rank))
    except OSError as error:
        raise FileError(f"cannot keep the tuning in {path.parent}: {error.strerror}") from None
