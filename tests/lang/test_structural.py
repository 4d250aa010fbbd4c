import itertools
import json
from pathlib import Path

import numpy as np
import pytest

import relax
from relax import ir, op, script, te, tir
from relax.errors import MismatchError, ModelError, UnsupportedError


def program(names="xyn", *, swap=False, axis=0, weight=1.0, offset=1, dataflow=True, shift=0.0, pure=True):
    n = tir.Var(names[2])
    x, y = (relax.var(name, (n, 20)) for name in names[:2])
    bb = relax.BlockBuilder()
    with bb.function("main", [x, y], pure=pure):
        bb.start_block(dataflow)
        value = bb.emit(op.sum(y - x if swap else x - y, axis=axis, keepdims=True))
        value = bb.emit(value * relax.const(np.full(20, weight, "float32")))
        value = bb.emit_te(lambda a: te.compute((n + offset,), lambda i: a[0, 0] + shift), value)
        bb.emit_func_output(bb.emit_output(value))
    return bb.get()


VARIANTS = [
    {},
    {"swap": True},
    {"axis": 1},
    {"weight": 0.0},
    {"weight": -0.0},
    {"weight": np.nan},
    {"offset": 2},
    {"dataflow": False},
    {"shift": 1.0},
    {"pure": False},
]


def test_names_do_not_matter_and_everything_else_does():
    for a, b in itertools.product(VARIANTS, repeat=2):
        left, right = program(**a), program("pqm", **b)
        assert ir.structural_equal(left, right) == (a is b)
        assert (ir.structural_hash(left) == ir.structural_hash(right)) == (a is b)


def test_symbols_pair_one_to_one():
    def function(*shapes):
        return relax.Function([relax.var("x", shape) for shape in shapes], ())

    assert ir.structural_equal(function(("a", "b"), ("a + 2 * b",)), function(("b", "a"), ("b + 2 * a",)))
    assert not ir.structural_equal(function(("a", "b"), ("a + 2 * b",)), function(("b", "a"), ("a + 2 * b",)))
    assert not ir.structural_equal(function(("a", "a")), function(("a", "b")))
    assert not ir.structural_equal(function(("a", "b")), function(("a", "a")))


def test_free_variables_are_paired_only_on_request():
    x, y, z = relax.var("x", ("n",)), relax.var("y", ("m",)), relax.var("z", ("n",))
    assert ir.structural_equal(x + x, x + x)
    assert not ir.structural_equal(x + x, y + y)
    assert ir.structural_equal(x + x, y + y, map_free_vars=True)
    assert not ir.structural_equal(x + x, x + z, map_free_vars=True)
    assert not ir.structural_equal(x, relax.var("w", (2,)), map_free_vars=True)


def test_an_attribute_left_out_is_its_default():
    x = relax.var("x", (2, 3))
    assert ir.structural_equal(relax.Call(op.nn.softmax, [x]), op.nn.softmax(x, axis=-1))


def test_the_first_difference_is_shown():
    with pytest.raises(MismatchError) as caught:
        ir.assert_structural_equal(program()["main"], program(swap=True)["main"])
    assert "body.blocks[0].bindings[0].value.args[0]:\n  left:  x\n  right: y" in str(caught.value)
    assert "R.subtract(y, x)" in str(caught.value)


def saved_things():
    x, flag = relax.var("input.1", ("n", 20)), relax.var("flag", (), "bool")
    mod = program(weight=np.nan)
    nested = relax.If(flag, op.exp(x) + relax.const(np.arange(20), "float32"), x)
    return [
        mod,
        mod["kernel"],
        relax.Function([x, flag], nested),
        nested,
        relax.Function([flag], nested),
        x,
        x.ty,
    ]


@pytest.mark.parametrize("thing", saved_things(), ids=lambda thing: type(thing).__name__)
def test_json_keeps_everything(thing):
    loaded = ir.load_json(ir.save_json(thing))
    ir.assert_structural_equal(loaded, thing, map_free_vars=True)
    if isinstance(thing, relax.Function):
        assert [p.name_hint for p in loaded.params] == [p.name_hint for p in thing.params]


@pytest.mark.parametrize(("ending", "read"), [("json", ir.load_json), ("txt", script.from_source)])
def test_a_file_of_format_version_1_still_opens(load, ending, read):
    mod = read(Path(__file__).with_name(f"saved_version_1.{ending}").read_text())
    data = np.float32(np.arange(40).reshape(2, 20) % 7)
    scaled = (data * np.arange(20)).sum(1)
    run = load(mod)["main"]
    assert run(data, True).numpy().tolist() == np.cumsum(scaled).tolist()
    assert run(data, False).numpy().tolist() == (-scaled).tolist()


def test_damaged_json_is_refused():
    saved = json.loads(ir.save_json(program()))
    damage = [
        {"version": 2},
        {"format": "other"},
        {"constants": []},
        {"source": ["import os"]},
        {"source": 3},
    ]
    for text in ["", "[]", *(json.dumps(saved | change) for change in damage)]:
        with pytest.raises(ModelError):
            ir.load_json(text)


@pytest.mark.no_round_trip
def test_an_attribute_that_is_not_data_is_not_lost_silently():
    with pytest.raises(UnsupportedError, match="not plain data"):
        ir.save_json(program().with_attr("hook", script))
