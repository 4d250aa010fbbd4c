"""Functions that a plugin takes over."""

from types import SimpleNamespace

import numpy as np
import pytest

import relax
from relax import op, plugins, transform
from relax.dpl import is_op, wildcard
from relax.errors import CompileError, DTypeError, PluginError, ShapeError

X = relax.var("x", ("n", 2))
DATA = np.arange(6, dtype=np.float32).reshape(3, 2)
EXP = is_op("exp")(wildcard())
MARKED = EXP.partition(relax.Function([X], -op.exp(op.concat([X, X]))), {"Codegen": "acme"})


def codegen(compile_function):
    hook = plugins.hookimpl(lambda: {"acme": compile_function})
    return plugins.registered(SimpleNamespace(relax_codegens=hook), "acme")


@pytest.mark.parametrize("target", ["numpy", None])
def test_the_plugin_gets_the_function_and_its_sizes(target):
    seen = []

    def compile_function(func):
        seen.append([str(param.ty) for param in func.params])
        return lambda x, sizes: x + sizes[0]

    with codegen(compile_function):
        model = relax.compile(MARKED, target)
        for rows in (3, 1):
            np.testing.assert_array_equal(model(DATA[:rows]), -np.tile(DATA[:rows] + rows, (2, 1)))
    assert seen == [["Tensor((n * 2, 2), float32)", "Shape((n,))"]] * 2


def test_fuse_ops_by_pattern_marks_functions():
    mod = relax.IRModule.from_expr(op.exp(op.exp(X)))
    marked = transform.FuseOpsByPattern([("acme.exp", EXP)], annotate_codegen=True)(mod)
    assert dict(marked["fused_relax_exp_acme"].attrs) == {"Composite": "acme.exp", "Codegen": "acme"}
    with codegen(lambda func: lambda x: x * 2):
        np.testing.assert_array_equal(relax.compile(marked, "numpy")(DATA), DATA * 4)


def test_without_the_plugin_the_target_compiles_the_function():
    with pytest.warns(plugins.PluginWarning, match="no plugin provides the codegen 'acme'"):
        model = relax.compile(MARKED, "numpy")
    np.testing.assert_allclose(model(DATA), -np.exp(np.tile(DATA, (2, 1))), rtol=1e-6)


@pytest.mark.parametrize("target", ["numpy", None])
def test_a_saved_model_asks_the_plugin_again(target, tmp_path):
    with codegen(lambda func: lambda x, sizes: x + 1):
        relax.compile(MARKED, target).save(tmp_path / "model.rlx")
    with codegen(lambda func: lambda x, sizes: x + len(func.params) * sizes[0]):
        np.testing.assert_array_equal(relax.load(tmp_path / "model.rlx")(DATA), -np.tile(DATA + 6, (2, 1)))
    with pytest.raises(PluginError, match="acme"):
        relax.load(tmp_path / "model.rlx")(DATA)


@pytest.mark.parametrize("attrs", [{}, {"Composite": "exp"}, {"Primitive": True}, {"Codegen": "acme"}])
def test_a_partitioned_function_compiles_by_itself(attrs):
    with codegen(lambda func: np.exp):
        model = relax.compile(EXP.partition(op.exp(X), attrs).op, "numpy")
        np.testing.assert_allclose(model(DATA), np.exp(DATA), rtol=1e-6)


def overwrite(x, sizes):
    x[...] = 0


@pytest.mark.parametrize(
    ("run", "error"),
    [
        (lambda x, sizes: x[1:], ShapeError),
        (lambda x, sizes: x.astype(np.float64) + 0.1, DTypeError),
        (overwrite, ValueError),
        (None, CompileError),
    ],
)
def test_a_faulty_plugin_is_caught(run, error):
    with codegen(lambda func: run), pytest.raises(error):
        relax.compile(MARKED, "numpy")(DATA)
