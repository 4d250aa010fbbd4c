import numpy as np
import onnx.parser
import pytest

import relax
from relax import op, transform

X = relax.var("x", ("n", 5))
DATA = np.linspace(-3, 3, 15, dtype=np.float32).reshape(3, 5)
EXPECTED = DATA + np.sin(2 * DATA) ** 2 / 2


@pytest.mark.parametrize("target", ["numpy", None])
def test_the_operator_is_found_by_name_and_compiles(target):
    snake = relax.ir.Op.get("acme.snake")
    model = relax.compile(relax.Function([X], snake(X, alpha=2.0)), target)
    np.testing.assert_allclose(model(DATA), EXPECTED, atol=1e-5)


def test_an_onnx_model_with_the_operator():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18, "com.acme": 1]>
        graph (float[n, 5] x) => (float[n, 5] y) { y = com.acme.Snake<alpha = 2.0>(x) }
    """)
    np.testing.assert_allclose(relax.compile(model)(DATA), EXPECTED, atol=1e-5)


@pytest.mark.parametrize(("divisor", "found"), [(2, True), (3, False)])
def test_the_pass_is_in_the_default_pipeline(divisor, found):
    @transform.pass_instrument
    class Watch:
        def run_after_pass(self, mod, info):
            if info.name == "RecognizeSnake":
                self.calls = [binding.value.op_name for binding in mod["main"].body.bindings]

    watch = Watch()
    with transform.PassContext(instruments=[watch]):
        model = relax.compile(relax.Function([X], op.sin(2 * X) ** 2 / divisor + X))
    assert (watch.calls == ["acme.snake"]) is found
    np.testing.assert_allclose(model(DATA), DATA + np.sin(2 * DATA) ** 2 / divisor, atol=1e-5)
