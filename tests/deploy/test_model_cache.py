"""The cache of whole compiled models, and files that hold code for several CPUs."""

import json
import logging
import os
import platform
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import relax
from relax import plugins
from relax.cli.app import main
from relax.driver import caching
from relax.errors import DeviceError, InputError, ModelError
from relax.runtime import cache
from relax_target_llvm import runner
from tests.deploy.exported import Library, needs_cc

X = np.ones((2, 300), np.float32)


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("RELAX_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("RELAX_NO_CACHE", raising=False)
    monkeypatch.setattr(cache, "_MIN_FREE_BYTES", 0)
    caplog.set_level(logging.INFO, "relax")
    return lambda: sorted((tmp_path / "cache" / "models").glob("*"))


def write(path, value, **options):
    """A model that adds `value`. Its file's time and size are the same for every value."""
    proto = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18]> g (float[n, 300] x) => (y) { y = Add(x, w) }'
    )
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.full(300, value, np.float32), "w"))
    path.with_name("data").unlink(missing_ok=True)
    onnx.save(proto, path, **options)
    for file in path.parent.glob("*"):
        os.utime(file, ns=(0, 0))
    return path


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "model.onnx", 1)


@pytest.fixture
def hits(caplog):
    """Compile, and give whether that was a hit and what the model adds."""

    def compile(source, **options):
        caplog.clear()
        model = relax.compile(source, **options)
        return "in the cache" in caplog.text, float(model(X)[0, 0] - 1)

    return compile


def test_a_hit_imports_neither_the_frontend_nor_the_passes(path):
    relax.compile(path)
    heavy = "onnx relax.op relax.transform relax.lowering relax_patterns.passes relax_target_llvm.schedule"
    program = f"""import sys, numpy, relax
assert relax.compile({str(path)!r})(numpy.ones((2, 300), "f"))[0, 0] == 2
print(sorted(set({heavy.split()}) & set(sys.modules)))"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


@pytest.mark.parametrize("options", [{}, {"save_as_external_data": True, "location": "data"}])
def test_a_changed_model_never_gets_stale_code(path, hits, options):
    found = [hits(write(path, value, **options)) for value in (1, 1, 2, 2, 1)]
    assert found == [(False, 1), (True, 1), (False, 2), (True, 2), (True, 1)]


def test_the_key_is_the_content_and_the_options(path, hits):
    assert not hits(path)[0]
    assert hits(path.rename(path := path.with_name("moved.onnx")), threads=1)[0]
    assert [hits(path.read_bytes())[0] for _ in range(2)] == [False, True]
    for options in (
        {"shape_dict": {"x": [2, 300]}},
        {"specialize": [{"n": 2}]},
        {"target": "llvm -mcpu=generic"},
    ):
        assert [hits(path, **options)[0] for _ in range(2)] == [False, True]


def test_what_the_key_cannot_cover_is_not_cached(path, hits, models):
    with relax.transform.PassContext(opt_level=0):
        assert not hits(path)[0]
    with plugins.registered(object(), "acme"):
        assert not hits(path)[0]
    assert not models()


def test_a_file_that_changes_during_the_compile_is_not_stored(path, hits, models, monkeypatch):
    inner = relax.driver.import_and_build
    monkeypatch.setattr(relax.driver, "import_and_build", lambda *a, **k: write(path, 5) and inner(*a, **k))
    assert (hits(path), models()) == ((False, 5), [])


@pytest.mark.parametrize("damage", ["empty", "weight", "swapped", "open to others"])
def test_a_damaged_entry_is_compiled_again(path, hits, models, damage):
    hits(path)
    (entry,), content = models(), models()[0].read_bytes()
    if os.name == "posix":
        assert entry.stat().st_mode & 0o077 == entry.parent.stat().st_mode & 0o077 == 0
    elif damage == "open to others":
        pytest.skip("on Windows the user's folder keeps others out")
    if damage == "swapped":
        hits(write(path.with_name("other.onnx"), 2))
        entry.write_bytes(next(other for other in models() if other != entry).read_bytes())
    elif damage == "open to others":
        entry.chmod(0o666)
    else:
        entry.write_bytes(b"" if damage == "empty" else content[:4099] + b"!" + content[4100:])
    assert [hits(path) for _ in range(2)] == [(False, 1), (True, 1)]


def test_it_is_bounded_and_harmless_without_room(path, hits, models, monkeypatch):
    hits(path)
    monkeypatch.setenv("RELAX_CACHE_GB", f"{2.5 * models()[0].stat().st_size / 1e9:.9f}")
    with ThreadPoolExecutor(3) as pool:
        paths = [write(path.with_name(f"{value}.onnx"), value) for value in (2, 3, 4)] * 2
        assert [model(X)[0, 0] for model in pool.map(relax.compile, paths)] == [3, 4, 5] * 2
    assert len(models()) <= 2
    monkeypatch.setattr(cache, "_MIN_FREE_BYTES", 1 << 62)
    assert [hits(write(path, 7)) for _ in range(2)] == [(False, 7)] * 2
    monkeypatch.setenv("RELAX_CACHE_DIR", str(path / "in a file"))
    assert hits(path) == (False, 7)


@needs_cc
def test_a_hit_can_do_all_that_a_compiled_model_can(path, tmp_path):
    first, hit, late = (relax.compile(path) for _ in range(3))
    assert hit.exe.source("loops") == first.exe.source("loops")
    path.unlink()
    late.export_library(tmp_path / "c")
    with Library(tmp_path / "c") as library:
        assert library(X)[0][0, 0] == 2
    with pytest.raises(ModelError, match="its file, which has changed"):
        late.exe.source()


def test_the_command_shows_and_clears_it(path, capsys):
    def command(*options):
        with pytest.raises(SystemExit, match="0"):
            main(["cache", "--json", *options])
        return json.loads(capsys.readouterr().out)

    relax.compile(path)
    (kept := cache.cache_root() / "models" / "notes.txt").write_text("not ours")
    assert command()["models"]["entries"] == 1
    assert [command("--clear")[kind]["entries"] for kind in cache.KINDS] == [0, 0]
    assert kept.exists()


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="the levels are x86's")
def test_one_file_for_several_cpus(path, monkeypatch):
    targets = ["llvm -mcpu=x86-64", "llvm -mtriple=aarch64-linux-gnu", "llvm -mcpu=x86-64-v2"]
    model = relax.compile(path, targets)
    model.save(saved := path.with_suffix(".rlx"))
    for loaded in (model, relax.load(saved), relax.load(saved, share=True), relax.load(saved.read_bytes())):
        assert (loaded.exe.target, loaded(X)[0, 0]) == (targets[2], 2)
    monkeypatch.setattr(runner, "host_features", lambda: {"sse2"})
    assert (relax.load(saved).exe.target, relax.load(saved)(X)[0, 0]) == (targets[0], 2)
    monkeypatch.setattr(runner, "host_features", set)
    with pytest.raises(DeviceError, match="which this CPU lacks"):
        relax.load(saved)
    with pytest.raises(InputError, match="one kind"):
        relax.compile(path, ["llvm", "numpy"])
    with pytest.raises(ModelError, match="the saved model is damaged"):
        relax.load(saved.read_bytes()[:-9])


@pytest.mark.skipif(sys.platform != "linux", reason="when a mapped file's times change depends on the system")
@pytest.mark.parametrize("is_in_memory", [False, True])
def test_data_that_is_written_through_a_mapping_is_not_stale(tmp_path, hits, monkeypatch, is_in_memory):
    monkeypatch.setattr(caching, "_MIN_REMEMBERED_BYTES", 0)
    monkeypatch.setattr(caching, "_SETTLED_SECONDS", 0)
    with tempfile.TemporaryDirectory(dir="/dev/shm" if is_in_memory else tmp_path) as folder:
        path = write(Path(folder, "model.onnx"), 1, save_as_external_data=True, location="data")
        weights = np.memmap(Path(folder, "data"), np.float32, "r+")
        for value in (2, 3):
            weights += 1
            assert hits(path) == (False, value)

        def build_then_write(*args, **keywords):
            exe = build(*args, **keywords)
            weights[:] = 5
            return exe

        weights[:], build = 4, relax.driver.import_and_build
        monkeypatch.setattr(relax.driver, "import_and_build", build_then_write)
        assert [hits(path) for _ in range(2)] == [(False, 4), (False, 5)]
