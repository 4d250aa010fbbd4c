import pytest

import relax
from relax import ir


def in_dataflow(expr):
    """The function of the free variables of `expr`, as one dataflow block of flat bindings."""
    builder = relax.BlockBuilder()
    with builder.function("main", ir.free_vars(expr)):
        with builder.dataflow():
            out = builder.emit_output(expr)
        builder.emit_func_output(out)
    return builder.get()["main"]


@pytest.fixture
def flat():
    return in_dataflow


@pytest.fixture(params=["nested", "bindings"])
def form(request):
    """Gives a program in one of the two forms that patterns must treat alike."""
    return in_dataflow if request.param == "bindings" else lambda expr: ir.Function(ir.free_vars(expr), expr)
