"""Timing each kernel and builtin of a call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from relax import sym, tir
from relax.errors import InputError
from relax.profiling import Call, Profile, Run
from relax.runtime.program import Segment, Step
from relax.runtime.sizes import Sizes
from relax.runtime.vm import VirtualMachine


class _Span(NamedTuple):
    what: tuple[Step, Sizes] | str
    start: float
    end: float
    nested: float


class _Recorder(VirtualMachine):
    """Runs the code that another VM has loaded, so that the callers of that one are not disturbed."""

    def __init__(self, vm: VirtualMachine) -> None:
        _ = vm.runner
        vars(self).update(vars(vm))
        self._instrument, self.observer = None, self._step
        self.spans: list[_Span] = []
        self._spent = 0.0

    def sizes(self, segment: Segment, symbols: dict[sym.Var, int]) -> Sizes:
        self._current = super().sizes(segment, symbols)
        return self._current

    def _step(self, step: Step, run: Callable[[], None], tensors: Callable[[], list[Any]]) -> None:
        self._timed((step, self._current), run)

    def observed(self, func: Any, name: str, run: Callable[[], Any], args: Callable[[], list[Any]]) -> Any:
        callee = next((getattr(arg, "__name__", None) for arg in args()[:1] if callable(arg)), None)
        return self._timed(f"{name}({callee})" if callee else name, run)

    def _timed(self, what: tuple[Step, Sizes] | str, run: Callable[[], Any]) -> Any:
        spent, start = self._spent, perf_counter()
        result = run()
        end = perf_counter()
        self.spans.append(_Span(what, start, end, self._spent - spent))
        self._spent = spent + end - start
        return result


def _facts(step: Step, sizes: Sizes) -> dict[str, Any]:
    flops, traffic = (
        None if dim is None else sym.evaluate(dim, sizes.symbols) for dim in (step.flops, step.traffic)
    )
    values = tuple((var.name, value) for var, value in sizes.symbols.items() if var is not tir.THREADS)
    nodes = tuple(dict.fromkeys(map(str, step.origin)))
    return {"name": step.name, "nodes": nodes, "flops": flops, "bytes": traffic, "sizes": values}


def profile(vm: VirtualMachine, name: str, args: Sequence[Any], runs: int, warmup: int) -> Profile:
    for label, count, least in (("runs", runs, 1), ("warmup", warmup, 0)):
        if not isinstance(count, int) or count < least:
            raise InputError(f"{label} must be a whole number of at least {least}, not {count!r}")
    vm.routine(name)
    recorder = _Recorder(vm)
    for _ in range(warmup):
        recorder.call(name, args)
    measured, zero = [], perf_counter()
    for _ in range(runs):
        recorder.spans, start = [], perf_counter()
        recorder.call(name, args)
        measured.append((start, perf_counter(), recorder.spans))

    positions = {id(step): position for position, step in enumerate(vm.exe.steps())}
    known: dict[tuple[int, Sizes], dict[str, Any]] = {}

    def call(span: _Span) -> Call:
        times = {"start": span.start - zero, "end": span.end - zero}
        facts: dict[str, Any] = times | {"seconds": span.end - span.start - span.nested}
        if isinstance(span.what, str):
            return Call(span.what, **facts)
        step, sizes = span.what
        if (key := (positions[id(step)], sizes)) not in known:
            known[key] = _facts(step, sizes)
        return Call(step=key[0], **facts, **known[key])

    finished = [
        Run(start - zero, end - zero, tuple(map(call, sorted(spans, key=lambda span: span.start))))
        for start, end, spans in measured
    ]
    return Profile(name, vm.exe.target, vm.runner.threads, tuple(finished))
