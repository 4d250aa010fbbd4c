"""The forms that a program comes in, its inputs and outputs, and what is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import relax
from relax.errors import InputError, ModelError, ShapeError, UnsupportedError
from relax.frontend.stablehlo import from_stablehlo
from tests.stablehlo.checking import assert_agrees, exported, normal

X = normal(2, 3)
ADDING = """
func.func @main(%a: tensor<?x3xf32>, %b: tensor<?x3xf32>) -> tensor<?x3xf32> {
  %sum = stablehlo.add %a, %b : tensor<?x3xf32>
  return %sum : tensor<?x3xf32>
}
"""


def function(x):
    return jnp.arctan(x) @ X.T


FORMS = {
    "export": lambda export: export,
    "serialised": lambda export: export.serialize(),
    "text": lambda export: export.mlir_module(),
    "bytecode": lambda export: export.mlir_module_serialized,
    "text from Windows": lambda export: export.mlir_module().replace("\n", "\r\n").encode("utf-8-sig"),
    "lowering": lambda export: jax.jit(function).lower(X),
    "module": lambda export: jax.jit(function).lower(X).compiler_ir(),
    "several platforms": lambda export: jax.export.export(jax.jit(function), platforms=["tpu", "cpu"])(X),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_also_from_a_file(form, tmp_path):
    source = FORMS[form](jax.export.export(jax.jit(function))(X))
    assert_agrees(relax.compile(source, "numpy"), function, X)
    if isinstance(source, bytes | bytearray):
        (tmp_path / "model.bin").write_bytes(source)
        assert_agrees(relax.compile(tmp_path / "model.bin", "numpy"), function, X)


def test_nested_inputs_and_outputs_keep_their_order_and_names():
    def nested(batch, scale):
        return {"sum": batch["b"] + batch["a"][1], "a": (batch["b"] * scale,)}

    args = {"b": X, "a": [np.int32(1), 2 * X]}, np.float32(3)
    model = relax.compile(jax.export.export(jax.jit(nested))(*args), "numpy")
    assert [spec.name for spec in model.inputs] == ["arg0", "batch.a.1", "batch.b", "scale"]
    assert [spec.name for spec in model.outputs] == ["a.0", "sum"]
    assert_agrees(model, nested, *args)


def test_the_constraints_of_an_export_are_checked():
    def halves(x):
        return x.reshape(2, -1).sum(0)

    model = relax.compile(exported(halves, (X[0],), ["2 * n"], constraints=["n <= 3"]), "numpy")
    assert_agrees(model, halves, normal(6))
    for length, reason in [(5, "remainder"), (8, "n <= 3"), (0, ">= 1")]:
        with pytest.raises(ShapeError, match=reason):
            model(normal(length))


def test_sizes_without_names_must_still_agree():
    model = relax.compile(ADDING, "numpy")
    np.testing.assert_array_equal(model(X, X), 2 * X)
    with pytest.raises(ShapeError, match="must be equal"):
        model(X, X[:1])


def test_input_info_names_or_fixes_sizes():
    assert from_stablehlo(ADDING, [((2, 3), "float32")] * 2)["main"].ret_ty.known == (2, 3)
    with pytest.raises(InputError, match="input 'arg1' is float32 of"):
        from_stablehlo(ADDING, [(("n", 3), "float32"), (("n", 4), "float32")])


@pytest.mark.parametrize("count", [3, 300])
def test_bfloat16_constants(count):
    weights = np.append(normal(count), -np.inf).astype("bfloat16")
    model = relax.compile(jax.export.export(jax.jit(lambda x: x * weights))(weights), "numpy")
    np.testing.assert_array_equal(model(np.ones_like(weights)), weights)


def test_operations_that_only_other_frameworks_write():
    program = """
    func.func @main(%x: !T, %s: !V, %o: !V) -> tuple<!T, tuple<!T, tensor<4x3xf32>>> {
      %y, %mean, %variance = "stablehlo.batch_norm_training"(%x, %s, %o)
        {epsilon = 0.5 : f32, feature_index = 1 : i64} : (!T, !V, !V) -> (!T, !V, !V)
      %pair = stablehlo.tuple %mean, %variance : tuple<!V, !V>
      %second = stablehlo.get_tuple_element %pair[1] : (tuple<!V, !V>) -> !V
      %z = "stablehlo.batch_norm_inference"(%x, %s, %o, %o, %second)
        {epsilon = 0.25 : f32, feature_index = 1 : i64} : (!T, !V, !V, !V, !V) -> !T
      %rows = stablehlo.broadcast %mean, sizes = [4] : (!V) -> tensor<4x3xf32>
      %inner = stablehlo.tuple %z, %rows : tuple<!T, tensor<4x3xf32>>
      %all = stablehlo.tuple %y, %inner : tuple<!T, tuple<!T, tensor<4x3xf32>>>
      return %all : tuple<!T, tuple<!T, tensor<4x3xf32>>>
    }
    """.replace("!T", "tensor<2x3xf32>").replace("!V", "tensor<3xf32>")

    def expected(x, scale, offset):
        trained = (x - x.mean(0)) / jnp.sqrt(x.var(0) + 0.5) * scale + offset
        return trained, (x - offset) / jnp.sqrt(x.var(0) + 0.25) * scale + offset, jnp.tile(x.mean(0), (4, 1))

    assert_agrees(relax.compile(program, "numpy"), expected, X, normal(3), normal(3, seed=1))


def test_what_we_lack_is_named_with_its_line():
    def lacking(x):
        return jnp.linalg.cholesky(x @ x.T), lax.approx_max_k(x, 2)

    line = f"test_sources.py:{lacking.__code__.co_firstlineno + 1}"
    with pytest.raises(
        UnsupportedError, match=rf"custom call 'lapack_spotrf_ffi' \(at .*{line}\).*'ApproxTopK'"
    ):
        relax.compile(jax.export.export(jax.jit(lacking))(X))


def test_damage_is_reported(tmp_path):
    export = jax.export.export(jax.jit(function))(X)
    for whole in (export.serialize(), export.mlir_module_serialized, ADDING):
        with pytest.raises(ModelError, match=r"damaged|not valid StableHLO"):
            from_stablehlo(whole[: len(whole) * 2 // 3])
    with pytest.raises(ModelError, match="cannot be read"):
        relax.compile(tmp_path / "missing.mlir")


def test_calls_that_multiply_are_refused_before_they_are_inlined():
    def twice(name, callee):
        return f"func.func @{name}() {{ call @{callee}() : () -> () call @{callee}() : () -> () return }}\n"

    chain = "".join(twice(f"f{k}" if k else "main", f"f{k + 1}") for k in range(40))
    with pytest.raises(UnsupportedError, match="more than 2,000,000 operations"):
        from_stablehlo(chain + "func.func @f40() { return }")
    with pytest.raises(UnsupportedError, match="calls itself"):
        from_stablehlo(twice("main", "main"))
