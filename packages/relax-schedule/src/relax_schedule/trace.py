"""The steps of a schedule as lines of text, which kernels and tuning records carry."""

from __future__ import annotations

import ast
import contextlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias

from relax.errors import ScheduleError
from relax_schedule.tree import Block, Loop, Root

if TYPE_CHECKING:
    from relax_schedule.schedule import Schedule


@dataclass(frozen=True, eq=False)
class Sample:
    """A number that was drawn. It is no `int`, so that a step which uses it gets the new one in a replay."""

    value: int | None


@dataclass(frozen=True)
class Name:
    """Stands for the block, loop or sample that an earlier step gave."""

    text: str

    def __repr__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Step:
    """`results = method(*args)`. A step that samples has the `decision` that it came to."""

    results: tuple[Name, ...]
    method: str
    args: tuple[Any, ...]
    decision: Any = None

    def __str__(self) -> str:
        parts = [*map(repr, self.args), *([] if self.decision is None else [f"decision={self.decision!r}"])]
        results = f"{', '.join(map(repr, self.results))} = " if self.results else ""
        return f"{results}{self.method}({', '.join(parts)})"


Handle: TypeAlias = Block | Loop | Root | Sample
"""What a step gives, and a later one may take."""
_PREFIXES = {Block: "b", Root: "b", Loop: "l", Sample: "v"}


class Recorder:
    """Collects the steps of one kernel. It names what each gives, as in `b0`, `l1` and `v2`."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.names: dict[Handle, Name] = {}
        self._count = itertools.count()

    def _spelled(self, arg: Any) -> Any:
        if isinstance(arg, list | tuple):
            return list(map(self._spelled, arg))
        return self.names[arg] if isinstance(arg, Handle) else arg

    def record(self, method: str, args: Sequence[Any], result: Any, decision: Any = None) -> None:
        spelled = tuple(self._spelled(args))  # first, since a result may be one of the arguments
        results = _listed(result)
        names = tuple(Name(f"{_PREFIXES[type(each)]}{next(self._count)}") for each in results)
        self.names.update(zip(results, names))
        self.steps.append(Step(names, method, spelled, decision))


def _listed(result: Any) -> list[Any]:
    """What a step gave, which is nothing, a handle or a list of them."""
    if result is None:
        return []
    return result if isinstance(result, list) else [result]


def _value(node: ast.expr) -> Any:
    if isinstance(node, ast.List | ast.Tuple):
        return list(map(_value, node.elts))
    return Name(node.id) if isinstance(node, ast.Name) else ast.literal_eval(node)


def _step_of(statement: ast.stmt) -> Step | None:
    """The step that `a, b = method(...)` or `method(...)` spells."""
    if not isinstance(statement, ast.Assign | ast.Expr) or not isinstance(call := statement.value, ast.Call):
        return None
    if not isinstance(call.func, ast.Name) or any(keyword.arg != "decision" for keyword in call.keywords):
        return None
    targets = ast.walk(statement.targets[0]) if isinstance(statement, ast.Assign) else ()
    results = tuple(Name(node.id) for node in targets if isinstance(node, ast.Name))
    decision = _value(call.keywords[0].value) if call.keywords else None
    return Step(results, call.func.id, tuple(map(_value, call.args)), decision)


def _parsed(line: str) -> Step:
    """A line may come from a file, so it is only parsed, and never run."""
    with contextlib.suppress(SyntaxError, ValueError, TypeError, RecursionError):
        (statement,) = ast.parse(line).body
        if step := _step_of(statement):
            return step
    raise ScheduleError(f"{line!r} is no step of a schedule")


@dataclass(frozen=True)
class Trace:
    """The steps of a schedule, in order."""

    steps: tuple[Step, ...] = ()

    @property
    def insts(self) -> tuple[Step, ...]:
        """TVM's word for the steps."""
        return self.steps

    @staticmethod
    def from_lines(lines: Sequence[str]) -> Trace:
        return Trace(tuple(map(_parsed, lines)))

    def as_python(self) -> tuple[str, ...]:
        return tuple(map(str, self.steps))

    def __str__(self) -> str:
        return "\n".join(self.as_python())

    def show(self) -> None:
        print(self)

    @property
    def decisions(self) -> dict[int, Any]:
        """The decision of each step that samples, by the step's position."""
        return {at: step.decision for at, step in enumerate(self.steps) if step.method.startswith("sample_")}

    def with_decisions(self, decisions: Mapping[int, Any]) -> Trace:
        """The same steps with other decisions. Those that are left out will be drawn anew."""
        return Trace(tuple(replace(step, decision=decisions.get(at)) for at, step in enumerate(self.steps)))

    def apply_to_schedule(self, sch: Schedule, remove_postproc: bool = False) -> None:
        """Take these steps in `sch`, where each is checked again. TVM's `remove_postproc` has no effect."""
        known: dict[Name, Any] = {}

        def resolved(arg: Any) -> Any:
            if isinstance(arg, list):
                return list(map(resolved, arg))
            if isinstance(arg, Name) and arg not in known:
                raise ScheduleError(f"no earlier step gives {arg}")
            return known[arg] if isinstance(arg, Name) else arg

        for step in self.steps:
            if not getattr(method := getattr(sch, step.method, None), "is_step", False):
                raise ScheduleError(f"a schedule has no step '{step.method}'")
            options = {} if step.decision is None else {"decision": step.decision}
            try:
                result = method(*map(resolved, step.args), **options)  # type: ignore[misc]
            except TypeError as error:
                raise ScheduleError(f"'{step}' has wrong arguments: {error}") from None
            known.update(zip(step.results, _listed(result)))
