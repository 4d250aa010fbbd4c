"""The BlockBuilder: functions written one binding at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from relax.errors import IRError
from relax.ir.emitter import Emitter, normal_function
from relax.ir.expr import GlobalVar, Var
from relax.ir.module import IRModule


class BlockBuilder(Emitter):
    """Builds the functions of a module."""

    def __init__(self, mod: IRModule | None = None) -> None:
        super().__init__(mod)
        self._open: list[tuple[str, Sequence[Var], dict[str, Any], bool]] = []

    @contextmanager
    def function(
        self,
        name: str,
        params: Sequence[Var],
        attrs: Mapping[str, Any] | None = None,
        pure: bool = True,
        private: bool = False,
    ) -> Iterator[None]:
        """Build the function `name`, which `emit_func_output` ends."""
        depth = len(self._open)
        self._open.append(
            (name, params, {**(attrs or {}), **({} if private else {"global_symbol": name})}, pure)
        )
        try:
            with self.new_scope(params):
                yield
            if len(self._open) > depth:
                raise IRError(f"the function '{name}' has no output; call emit_func_output")
        finally:
            del self._open[depth:]

    @contextmanager
    def dataflow(self) -> Iterator[None]:
        self.start_block(True)
        try:
            yield
        finally:
            self.start_block(False)

    def emit_func_output(self, output: Any) -> GlobalVar:
        name, params, attrs, pure = self._open.pop()
        return self.add_func(normal_function(params, self.close(output), None, pure, attrs), name)
