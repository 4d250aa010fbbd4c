"""The container of a `.rlx` file: an uncompressed zip, one of whose members is aligned and can be mapped."""

from __future__ import annotations

import mmap
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, BinaryIO

import numpy as np
import xxhash

from relax.runtime.memory import ALIGNMENT, faulted_in, pages
from relax.te.evaluate import Array

WEIGHTS = "weights.bin"
_PAGE = 4096
"""What the weights are aligned to in the file, so that they can be mapped."""
_LOCAL_HEADER = struct.Struct("<4s22xHH")
"""A member's signature, and the lengths of the name and of the extra fields that follow."""
_ZIP64_FIELD = 20
"""The bytes of the extra field in which zipfile puts a member's 64-bit sizes."""
_PADDING_FIELD = 0xD935
"""The extra field in which other tools that align a zip's members put their padding."""
_PADDING_HEADER = struct.Struct("<HHH")
"""That field's id, the length of the rest of it, and the alignment. Zeros follow."""
_CHUNK = 256 << 10
"""The bytes that are read at once. They are still in the cache when they are hashed."""


def weight_offsets(arrays: Sequence[Array]) -> list[int]:
    """Where each array starts when they are laid end to end, aligned; and then their total size."""
    return list(accumulate((array.nbytes + -array.nbytes % ALIGNMENT for array in arrays), initial=0))


def weight_bytes(arrays: Iterable[Array]) -> Iterator[bytes | memoryview]:
    """The contents of that layout, without copies."""
    for array in arrays:
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        yield bytes(-array.nbytes % ALIGNMENT)


def checksum(pieces: Iterable[bytes | memoryview]) -> str:
    """The XXH3 hash of the pieces, which is several times as quick to find as a zip's CRC-32."""
    digest = xxhash.xxh3_64()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()


def _crc(pieces: Iterable[memoryview]) -> int:
    crc = 0
    for piece in pieces:
        crc = zlib.crc32(piece, crc)
    return crc


def _entry(name: str) -> zipfile.ZipInfo:
    entry = zipfile.ZipInfo(name)  # dated 1980, so that equal models give equal files
    entry.external_attr = 0o644 << 16
    return entry


def write(file: BinaryIO, weights: Mapping[str, Sequence[Array]], members: Mapping[str, bytes]) -> None:
    """`weights` are the members that are laid out from arrays, each from the start of a page."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, arrays in weights.items():
            entry = _entry(name)
            header = _LOCAL_HEADER.size + len(name) + _ZIP64_FIELD + _PADDING_HEADER.size
            padding = -(file.tell() + header) % _PAGE
            entry.extra = _PADDING_HEADER.pack(_PADDING_FIELD, 2 + padding, _PAGE) + bytes(padding)
            with archive.open(entry, "w", force_zip64=True) as member:
                for piece in weight_bytes(arrays):
                    member.write(piece)
            entry.extra = b""  # the directory at the end has no use for the padding
        for name, content in members.items():
            archive.writestr(_entry(name), content)


def starts_with_weights(file: BinaryIO) -> bool:
    """Whether `file` begins as a saved model does: as a zip whose first member is the weights."""
    head = file.read(_LOCAL_HEADER.size + len(WEIGHTS))
    return head.startswith(b"PK") and head[_LOCAL_HEADER.size :] == WEIGHTS.encode()


def _data_start(file: BinaryIO, archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> int | None:
    """Where the member's data starts, if it is stored, is aligned and ends where the next part starts."""
    file.seek(entry.header_offset)
    signature, *lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    start: int = entry.header_offset + _LOCAL_HEADER.size + sum(lengths)
    borders = {archive.start_dir, *(other.header_offset for other in archive.infolist())}
    plain = signature == b"PK\3\4" and entry.compress_type == zipfile.ZIP_STORED
    return start if plain and start % ALIGNMENT == 0 and start + entry.file_size in borders else None


def _filled(memory: Array, source: Any) -> Iterator[memoryview]:
    """Fill `memory` from the stream `source`, and give each chunk as soon as it is there."""
    for part in faulted_in(memory):
        for offset in range(0, len(part), _CHUNK):
            chunk = part[offset : offset + _CHUNK].data
            if source.readinto(chunk) != len(chunk):
                raise ValueError("it is cut short")
            yield chunk


def read_weights(
    file: BinaryIO,
    archive: zipfile.ZipFile,
    name: str,
    size: int,
    expected: str | None,
    *,
    share: bool,
    verify: bool,
) -> Array:
    """The weights' bytes, read-only, in memory of their own or, with `share`, in the mapped file.

    They are compared with the checksum `expected`, or with the zip's in a file of version 1, which has no
    other. Weights that another zip tool has moved cannot be mapped, and are copied.
    """
    entry = archive.getinfo(name)
    if entry.file_size != size:
        raise ValueError(f"{name} has {entry.file_size:,} bytes, and should have {size:,}")
    start = _data_start(file, archive, entry)
    pieces: Iterable[memoryview]
    if share and start is not None:
        weights = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8, size, start)
        if not verify:
            return weights
        pieces = [weights.data]
    else:
        weights = pages(size)
        if start is not None:  # zipfile's own reader would copy each chunk twice, and find its CRC-32
            file.seek(start)
        pieces = _filled(weights, archive.open(entry) if start is None else file)
    is_intact = _crc(pieces) == entry.CRC if expected is None else checksum(pieces) == expected
    if not is_intact:
        raise ValueError("its weights do not match their checksum")
    weights.flags.writeable = False
    return weights
