"""Finding out what can be tuned in each kernel of a model, while it is compiled with the defaults."""

from collections.abc import Mapping, Sequence

from relax import te
from relax.driver import Tuned
from relax.runtime import Backend, Launch
from relax_schedule.trace import Trace


class Survey(Tuned):
    """Compiles each kernel with its default schedule, and notes by fingerprint what it has to tune."""

    def __init__(self) -> None:
        super().__init__(None)
        self.parameters: dict[str, Mapping[str, Sequence[int]]] = {}
        """The parameters of the target's own schedule, each with its valid values."""
        self.spaces: dict[str, tuple[te.PrimFunc, Sequence[Sequence[str]]]] = {}
        """The kernels without parameters whose schedules can be searched, with the traces that sample."""

    def __call__(
        self, backend: Backend, name: str, func: te.PrimFunc, constants: Mapping[int, te.Array]
    ) -> Launch:
        key = self.key_of(func, constants)
        if key not in self.parameters:
            self.parameters[key] = backend.parameters(func, constants)
            if not self.parameters[key] and (spaces := _spaces(backend, func)):
                self.spaces[key] = func, spaces
        return super().__call__(backend, name, func, constants)


def _spaces(backend: Backend, func: te.PrimFunc) -> Sequence[Sequence[str]]:
    """The target's default spaces, or else the user's own schedule if that samples."""
    if not func.schedule:
        return backend.search_spaces(func)
    is_followed = backend.fusion_policy(backend.target).follows_schedules
    return [func.schedule] if is_followed and Trace.from_lines(func.schedule).decisions else []
