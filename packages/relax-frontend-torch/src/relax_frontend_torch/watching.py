"""Noticing cheaply that a weight has changed.

A tensor's version counter misses writes through `.data`, so the watch is on its storage. A storage that is
marked copy-on-write loses the mark when anything asks for writable access; as nothing shares it, that
copies nothing. Only then are its contents hashed again.
"""

import ctypes
import hashlib
import weakref
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass
class _Watch:
    digest: bytes | None = None
    """None if the storage cannot be watched."""
    mapping: torch.UntypedStorage | None = None
    """The mapped file that the storage was moved out of, which views made earlier may still read."""


_watches: weakref.WeakKeyDictionary[torch.UntypedStorage, _Watch] = weakref.WeakKeyDictionary()


def _private_file_mappings() -> list[range]:
    try:
        lines = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    except OSError:
        return []
    spans = [fields[0].split("-") for fields in lines if fields[1].endswith("p") and fields[4] != "0"]
    return [range(int(start, 16), int(stop, 16)) for start, stop in spans]


def load_into_memory(weights: list[torch.Tensor]) -> None:
    """Move the weights that lie in a mapped checkpoint to PyTorch's own memory, where they can be watched."""
    foreign = [weight.untyped_storage() for weight in weights if not weight.untyped_storage().resizable()]
    mappings = _private_file_mappings() if foreign else []
    for storage in foreign:
        address = storage.data_ptr()
        if any(address in mapping for mapping in mappings):
            other = storage.clone()
            storage._swap_data_ptr_(other)
            _watches[storage] = _Watch(mapping=other)


def fingerprint(weight: torch.Tensor) -> tuple[bytes, int] | None:
    """A value that changes with the weight's contents, or None if they could change unnoticed."""
    storage = weight.untyped_storage()
    watch = _watches.get(storage) or _watches.setdefault(storage, _Watch())
    if watch.digest is None or not torch._C._is_cow_tensor(weight):
        watch.digest = None
        # A storage stops being resizable when numpy or another owner shares it, and they write unseen.
        if not storage.resizable() or storage.is_shared():
            return None
        contents = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
        digest = hashlib.sha256(contents).digest()
        try:
            torch._lazy_clone(weight.detach())
        except RuntimeError:  # its allocator does not allow it
            return None
        watch.digest = digest
    return watch.digest, int(weight.storage_offset())
