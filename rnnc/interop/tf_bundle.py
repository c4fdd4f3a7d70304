"""Reading a TensorFlow V2 checkpoint: a LevelDB table of protobuf entries, which point into files of raw tensors.

The only maintained reader is inside TensorFlow itself, and the two formats need little code.
"""

import math
import struct
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rnnc.errors import FileError
from rnnc.interop.optional import require

_MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_FOOTER = 48
_FLOATS = {1: torch.float32, 2: torch.float64, 14: torch.bfloat16, 19: torch.float16}

Message = dict[int, list[Any]]


def _varints(data: bytes, position: int, count: int) -> tuple[list[int], int]:
    values = []
    for _ in range(count):
        value = 0
        for shift in range(0, 70, 7):
            value, position = value | (data[position] & 0x7F) << shift, position + 1
            if data[position - 1] < 0x80:
                break
        values.append(value)
    return values, position


def _message(data: bytes) -> Message:
    """Protobuf fields by number: integers, or the bytes of anything else."""
    fields: Message = defaultdict(list)
    position = 0
    while position < len(data):
        (key,), position = _varints(data, position, 1)
        (value,), position = _varints(data, position, 1) if key & 7 in (0, 2) else ([{1: 8, 5: 4}[key & 7]], position)
        if key & 7:
            fields[key >> 3].append(data[position : position + value])
            position += value
        else:
            fields[key >> 3].append(value)
    return fields


def _number(message: Message, field: int) -> int:
    return int(message[field][-1]) if message[field] else 0


def _check(data: bytes, stored: bytes, path: Path) -> None:
    crc = require("google_crc32c", "reading a TensorFlow checkpoint").value(data)
    if struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF) != stored:
        raise FileError(f"{path.name} is damaged or cut short: a checksum is wrong")


def _block(table: bytes, handle: list[int], path: Path) -> Iterator[tuple[bytes, bytes]]:
    start, stop = handle[0], handle[0] + handle[1]
    _check(table[start : stop + 1], table[stop + 1 : stop + 5], path)
    if table[stop]:
        raise FileError(f"{path.name} is compressed, which TensorFlow's Saver does not do")
    block, key, position = table[start:stop], b"", 0
    while position < len(block) - 4 * (1 + int.from_bytes(block[-4:], "little")):
        (shared, own, size), position = _varints(block, position, 3)
        key = key[:shared] + block[position : position + own]
        position += own + size
        yield key, block[position - size : position]


def _ordered(number: int) -> bytes:
    """A signed number as OrderedCode writes it: its length in unary, then its bits."""
    length = (number if number >= 0 else ~number).bit_length() // 7 + 1
    header = ((1 << length) - 1) << (7 * length)
    return ((number & ((1 << 8 * length) - 1)) ^ header).to_bytes(length, "big")


class Bundle:
    def __init__(self, prefix: Path) -> None:
        self._prefix, path = prefix, Path(f"{prefix}.index")
        table = path.read_bytes()
        if not table.endswith(_MAGIC) or len(table) < _FOOTER:
            raise FileError(f"{path.name} is not the index of a TensorFlow checkpoint, or it is cut short")
        handles = (
            _varints(value, 0, 2)[0] for _, value in _block(table, _varints(table[-_FOOTER:], 0, 4)[0][2:], path)
        )
        self._entries = {key: _message(value) for handle in handles for key, value in _block(table, handle, path)}
        header = self._entries.pop(b"")
        if _number(header, 2):
            raise FileError("it was written on a big-endian machine")
        self._shards = _number(header, 1)
        self.names = [key.decode() for key in self._entries if not key.startswith(b"\0")]

    def is_float(self, name: str) -> bool:
        return _number(self._entries[name.encode()], 1) in _FLOATS

    def tensor(self, name: str) -> Tensor:
        entry = self._entries[name.encode()]
        if not entry[7]:
            return self._read(entry)
        shape, pieces = _shape(entry), []
        for encoded in entry[7]:  # a sharded variable lists its slices, each stored under a key of its own
            extents = [(_number(e, 1), _number(e, 2) if e[2] else -1) for e in map(_message, _message(encoded)[1])]
            key = b"\0%s\0\1\1%c" % (name.encode(), len(shape)) + b"".join(
                _ordered(n) for pair in extents for n in pair
            )
            pieces.append((extents, self._read(self._entries[key])))
        if sum(piece.numel() for _, piece in pieces) != math.prod(shape):
            raise FileError(f"some shards of {name} are missing")
        whole = pieces[0][1].new_zeros(shape)
        for extents, piece in pieces:
            whole[tuple(slice(start, start + size) for (start, _), size in zip(extents, piece.shape, strict=True))] = (
                piece
            )
        return whole

    def _read(self, entry: Message) -> Tensor:
        path = Path(f"{self._prefix}.data-{_number(entry, 3):05}-of-{self._shards:05}")
        with path.open("rb") as file:
            file.seek(_number(entry, 4))
            data = file.read(min(_number(entry, 5), path.stat().st_size))
        _check(data, entry[6][-1], path)
        dtype = _FLOATS[_number(entry, 1)]
        return (torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)).view(
            _shape(entry)
        )


def _shape(entry: Message) -> list[int]:
    return [_number(_message(dimension), 1) for shape in entry[2] for dimension in _message(shape)[2]]
