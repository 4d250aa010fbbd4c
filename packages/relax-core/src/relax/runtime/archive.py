"""The container of a `.rlx` file: an uncompressed zip, one of whose members is aligned and can be mapped."""

from __future__ import annotations

import mmap
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import BinaryIO

import numpy as np

from relax.runtime.memory import ALIGNMENT, pages
from relax.te.evaluate import Array

WEIGHTS = "weights.bin"
_PAGE = 4096
_LOCAL_HEADER = struct.Struct("<4s22xHH")
"""A member's signature, and the lengths of the name and of the extra fields that follow."""
_ZIP64_FIELD = 20
_PADDING_FIELD = 0xD935
"""The extra field in which other tools that align a zip's members put their padding."""
_CHUNK = 16 << 20


def weight_offsets(arrays: Sequence[Array]) -> list[int]:
    """Where each array starts when they are laid end to end, aligned; and then their total size."""
    return list(accumulate((array.nbytes + -array.nbytes % ALIGNMENT for array in arrays), initial=0))


def weight_bytes(arrays: Iterable[Array]) -> Iterator[bytes | memoryview]:
    """The contents of that layout, without copies."""
    for array in arrays:
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        yield bytes(-array.nbytes % ALIGNMENT)


def _entry(name: str) -> zipfile.ZipInfo:
    entry = zipfile.ZipInfo(name)  # dated 1980, so that equal models give equal files
    entry.external_attr = 0o644 << 16
    return entry


def write(file: BinaryIO, weights: Sequence[Array], members: Mapping[str, bytes]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        entry = _entry(WEIGHTS)
        room = _PAGE - _LOCAL_HEADER.size - len(WEIGHTS) - _ZIP64_FIELD - 4
        entry.extra = struct.pack("<HHH", _PADDING_FIELD, room, _PAGE) + bytes(room - 2)
        with archive.open(entry, "w", force_zip64=True) as member:
            for piece in weight_bytes(weights):
                member.write(piece)
        entry.extra = b""  # the directory at the end has no use for the padding
        for name, content in members.items():
            archive.writestr(_entry(name), content)


def _data_start(file: BinaryIO, archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> int | None:
    """Where the member's data starts, if it is stored, is aligned and ends where the next part starts."""
    file.seek(entry.header_offset)
    signature, *lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    start: int = entry.header_offset + _LOCAL_HEADER.size + sum(lengths)
    borders = {archive.start_dir, *(other.header_offset for other in archive.infolist())}
    plain = signature == b"PK\3\4" and entry.compress_type == zipfile.ZIP_STORED
    return start if plain and start % ALIGNMENT == 0 and start + entry.file_size in borders else None


def read_weights(file: BinaryIO, archive: zipfile.ZipFile, size: int, verify: bool) -> Array:
    """The weights' bytes, read-only. They are mapped, unless another zip tool has moved them."""
    entry = archive.getinfo(WEIGHTS)
    if entry.file_size != size:
        raise ValueError(f"{WEIGHTS} has {entry.file_size:,} bytes, and should have {size:,}")
    start = _data_start(file, archive, entry)
    if start is not None:
        weights = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8, size, start)
        if verify and zlib.crc32(weights.data) != entry.CRC:
            raise ValueError("its weights do not match their checksum")
        return weights
    weights = pages(size)
    with archive.open(entry) as member:
        for offset in range(0, size, _CHUNK):
            weights[offset : offset + _CHUNK] = np.frombuffer(member.read(_CHUNK), np.uint8)
    weights.flags.writeable = False
    return weights
