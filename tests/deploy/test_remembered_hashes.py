import os
import sys
import time

import pytest

from relax.driver import caching


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is trusted to time every change of a file")
def test_a_large_file_is_read_once_for_each_change_even_if_its_time_is_put_back(tmp_path, monkeypatch):
    reads, read = [], caching._hash_of_content
    monkeypatch.setenv("RELAX_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(caching, "_MIN_REMEMBERED_BYTES", 1)
    monkeypatch.setattr(caching, "_SETTLED_SECONDS", -1)
    monkeypatch.setattr(caching, "_hash_of_content", lambda path: reads.append(path) or read(path))
    (path := tmp_path / "weights").write_bytes(b"one")
    if not caching._times_show_every_write(path, path.stat()):
        pytest.skip("the temporary folder is not on a disk of its own")
    first, before = caching._hash_of_file(path), path.stat()
    assert caching._hash_of_file(path) == first and len(reads) == 1
    time.sleep(0.02)  # past the step of the file system's clock
    path.write_bytes(b"two")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert caching._hash_of_file(path) == read(path) != first
