import pytest

from relax.transform import module_pass, registry


@pytest.fixture(autouse=True)
def private_registry(monkeypatch):
    """Passes that a test defines are forgotten after it."""
    monkeypatch.setattr(registry, "_decorated", dict(registry._decorated))
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))


@pytest.fixture
def ran():
    return []


@pytest.fixture
def define(ran):
    """Defines a pass that only notes its name in `ran`."""

    def make(name, required=(), opt_level=0, invalidates=()):
        @module_pass(opt_level=opt_level, name=name, required=required, invalidates=invalidates)
        def note(mod, ctx):
            ran.append(name)
            return mod

        return note

    return make
