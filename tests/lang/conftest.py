import pytest

import relax


@pytest.fixture(params=["numpy", "llvm"])
def target(request):
    return request.param


@pytest.fixture
def load(target):
    """Compiles a module for each target in turn, and gives its VM."""
    return lambda mod: relax.VirtualMachine(relax.build(mod, target), relax.cpu())
