"""Marking matrix products, with their bias and activation, and running them with numpy."""

import numpy as np

import relax
from relax.dpl import is_op, wildcard
from relax.errors import CompileError
from relax.transform import function_pass

_ROUTINES = {"matmul": np.matmul, "add": np.add, "nn.relu": lambda x: np.maximum(x, 0)}

_product = is_op("matmul")(wildcard(), wildcard()).has_attr({"out_dtype": None})
_layer = _product.optional(lambda product: product + wildcard()).optional(is_op("nn.relu"))


@function_pass(opt_level=3, name="PartitionForBlas")
def partition_for_blas(func, mod, ctx):
    """Mark the matrix products that BLAS can take."""
    return (_layer.has_dtype("float32") | _layer.has_dtype("float64")).partition(func, {"Codegen": "blas"})


def compile_function(func):
    """Turn a marked function, which is flat and typed, into a function of numpy arrays."""
    steps = func.body.bindings
    for step in steps:
        if getattr(step.value, "op_name", None) not in _ROUTINES:
            raise CompileError(f"the codegen 'blas' cannot run {step.value}")

    def run(*arrays):
        values = dict(zip(func.params, arrays))
        for step in steps:
            operands = [x.data if isinstance(x, relax.Constant) else values[x] for x in step.value.args]
            values[step.var] = _ROUTINES[step.value.op_name](*operands)
        return values[func.body.body]

    return run
