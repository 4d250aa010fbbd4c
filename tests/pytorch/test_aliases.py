"""Writes whose reach depends on whether PyTorch copied a tensor or made a view of it."""

import io

import pytest
import torch

import relax
from relax.errors import ShapeError
from relax.frontend.torch import from_pytorch
from tests.pytorch.harness import Lambda, assert_agrees, assert_close, mostly_slow, rand

SHAPES = ((3, 2), (1, 4), (4, 1), (1, 1))


def write_the_copy(x):
    base = x * 2
    return base.t().contiguous().add_(1), base


def write_the_base(x):
    base = x * 2
    flat = base.t().reshape(-1)
    base[0] += 5
    return flat, base


def write_a_view_of_the_copy(x):
    base = torch.stack([x, -x], 2)
    base[..., 0].contiguous()[0].zero_()
    return (base.sum(2),)


def write_behind_a_column(x):
    base = x * 2
    column = base[:, 0].contiguous()  # only its stride has the size that is 1
    base.neg_()
    return (column,)


def write_beside_the_reader(x):
    first, second = torch.stack([x, -x]).unbind()
    return first.t().flatten().mul_(3), second + 1


WRITES = {
    f.__name__: f for f in (write_the_copy, write_the_base, write_a_view_of_the_copy, write_behind_a_column)
}


def exported(function, is_saved=False):
    sizes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    shapes = torch.export.ShapesCollection()
    shapes[example := rand(3, 5)] = sizes
    program = torch.export.export(Lambda(function), (example,), dynamic_shapes=shapes)
    if is_saved:
        torch.export.save(program, file := io.BytesIO())
        program = torch.export.load(file)
    return relax.compile(program, "numpy")


@pytest.mark.parametrize("name", mostly_slow(WRITES, "write_the_copy"))
def test_a_copy_that_is_a_view_at_a_size_of_one_shares_its_writes(name):
    model = Lambda(WRITES[name])
    compiled = relax.compile(from_pytorch(model, [(("n", "m"), "float32")]), "numpy")
    for shape in SHAPES:
        assert_agrees(compiled, model, rand(*shape))


@pytest.mark.parametrize("is_saved", [False, True])
def test_an_exported_program_refuses_the_sizes_at_which_its_copy_is_a_view(is_saved):
    compiled, x = exported(write_the_copy, is_saved), rand(3, 2)
    assert_close(compiled(x), write_the_copy(x))
    for shape in SHAPES[1:]:
        with pytest.raises(ShapeError, match="!= 1"):
            compiled(rand(*shape))


def test_a_write_that_no_other_tensor_shows_refuses_no_size():
    compiled = exported(write_beside_the_reader)
    for shape in SHAPES:
        assert_close(compiled(x := rand(*shape)), write_beside_the_reader(x))
