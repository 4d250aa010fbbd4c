import io
import zipfile

import ml_dtypes
import numpy as np
import pytest

from relax import dtypes
from relax.cli import tensor_files
from relax.cli.random_inputs import parse_dims, random_inputs, resolve_dims
from relax.driver import TensorSpec
from relax.errors import InputError, OutOfMemoryError

SYMBOLS = ["batch_size", "seq", "sequence_length"]


def test_a_dimension_is_found_by_its_name_or_a_prefix():
    given = parse_dims(["b=3", "seq=0", "sequ=7", "batch_size=3"])
    assert resolve_dims(given, SYMBOLS) == {"batch_size": 3, "seq": 0, "sequence_length": 7}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["s=1"], "could mean seq or sequence_length"),
        (["width=1"], "no dimension 'width'; the symbolic ones are batch_size, seq"),
        (["b=1", "batch=2"], "batch_size two sizes, 1 and 2"),
        *[([text], "NAME=SIZE") for text in ("batch", "=3", "batch=", "batch=-1", "batch=1.5")],
    ],
)
def test_bad_dimensions_are_named(options, message):
    with pytest.raises(InputError, match=message):
        resolve_dims(parse_dims(options), SYMBOLS)


@pytest.mark.parametrize("dtype", dtypes.ALL)
@pytest.mark.parametrize(("declared", "shape"), [((), ()), (("n", 3), (5, 3)), ((0, "n"), (0, 5))])
def test_random_inputs_fit_the_signature(dtype, declared, shape):
    specs = [TensorSpec(name, declared, dtype) for name in ("x", "mask", "position_ids", "token_type_ids")]
    for array in random_inputs(specs, {"n": 5}, seed=0).values():
        assert (array.shape, array.dtype.name) == (shape, dtype)


def test_random_integers_make_sense_to_a_text_model():
    names = ("input_ids", "attention_mask", "position_ids", "token_type_ids")
    ids, mask, positions, types = random_inputs(
        [TensorSpec(n, (2, 9), "int64") for n in names], {}, 0
    ).values()
    assert set(ids.flat) == {0, 1}
    assert mask.all()
    assert positions.tolist() == [list(range(9))] * 2
    assert not types.any()


def test_random_inputs_follow_the_seed():
    first, again, other = (random_inputs([TensorSpec("x", (9,), "float32")], {}, s)["x"] for s in (1, 1, 2))
    assert first.tolist() == again.tolist() != other.tolist()


def test_an_absurd_size_is_an_error_of_ours():
    with pytest.raises(OutOfMemoryError, match="'x'"):
        random_inputs([TensorSpec("x", ("n", "n"), "float32")], {"n": 10**30}, 0)


def saved(save, *arrays):
    file = io.BytesIO()
    save(file, *arrays)
    return file.getvalue()


def zip_of_text(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("notes.txt", "hello")


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "it is empty"),
        (b"1, 2, 3", "not a .npy or .npz file"),
        (saved(np.save, np.ones(99))[:20], "header"),
        (saved(np.save, np.ones(99))[:-8], "99"),
        (saved(np.savez, np.ones(99))[:-30], "zip"),
        (saved(np.save, np.array([{}])), "Object arrays"),
        (saved(zip_of_text), "'notes.txt' is not an array"),
    ],
    ids=["empty", "text", "cut header", "cut data", "cut archive", "objects", "other archive"],
)
def test_a_damaged_file_is_named(tmp_path, content, reason):
    (tmp_path / "bad.npy").write_bytes(content)
    with pytest.raises(InputError, match=rf"bad\.npy: .*{reason}"):
        tensor_files.read(tmp_path / "bad.npy")


def test_outputs_of_any_name_and_type_can_be_read_by_numpy(tmp_path):
    arrays = {"file": np.arange(3), "/layer.0/Add:0": np.array(1.5, ml_dtypes.bfloat16)}
    tensor_files.write(tmp_path / "out.npz", arrays)
    with np.load(tmp_path / "out.npz") as archive:
        assert {name: array.tolist() for name, array in archive.items()} == dict(
            zip(arrays, ([0, 1, 2], 1.5))
        )
