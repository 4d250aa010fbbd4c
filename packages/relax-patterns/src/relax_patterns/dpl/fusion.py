"""FuseOpsByPattern: named patterns become functions of the module, each one kernel or one plugin's job."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from relax import ir
from relax.errors import PassError
from relax.lowering.offload import closed_call
from relax.transform import PassContext, module_pass
from relax_patterns.dpl.editing import Region, edit_program
from relax_patterns.dpl.graph import is_sealed
from relax_patterns.dpl.partitioning import lift_matches
from relax_patterns.dpl.patterns import DFPattern


@dataclass(frozen=True)
class PatternCheckContext:
    """What a pattern's `check` is given: the match as a nested expression, and its annotated parts."""

    matched_expr: ir.Expr
    annotated_expr: Mapping[str, ir.Expr]


@dataclass(frozen=True)
class FusionPattern:
    """A pattern with a name such as "blas.matmul". `check` can turn a match down."""

    name: str
    pattern: DFPattern
    annotation_patterns: Mapping[str, DFPattern] | None = None
    check: Callable[[PatternCheckContext], object] | None = None

    def accepts(self, region: Region) -> bool:
        if self.check is None:
            return True
        match, (nested, _) = region.match, region.nested()
        parts = {key: match[part] for key, part in (self.annotation_patterns or {}).items() if part in match}
        annotated = {key: nested.get(expr, expr) for key, expr in parts.items()}
        return bool(self.check(PatternCheckContext(nested[match.root], annotated)))


def _fusion_pattern(entry: Any) -> FusionPattern:
    if isinstance(entry, tuple | list) and 2 <= len(entry) <= 4:
        entry = FusionPattern(*entry)
    if not (
        isinstance(entry, FusionPattern)
        and isinstance(entry.name, str)
        and isinstance(entry.pattern, DFPattern)
        and isinstance(entry.annotation_patterns, Mapping | None)
    ):
        raise PassError(
            f"FuseOpsByPattern takes (name, pattern, annotations=, check=) entries, not {entry!r}"
        )
    return entry


@module_pass(opt_level=0)
class FuseOpsByPattern:
    """Lift the matches of named patterns, earlier ones first, into `Composite` functions."""

    def __init__(
        self,
        patterns: Iterable[FusionPattern | Sequence[Any]],
        bind_constants: bool = True,
        annotate_codegen: bool = False,
    ) -> None:
        self.patterns = list(map(_fusion_pattern, patterns))
        self.bind_constants, self.annotate_codegen = bind_constants, annotate_codegen

    def transform_module(self, mod: ir.IRModule, ctx: PassContext) -> ir.IRModule:
        for entry in self.patterns:
            mod = self._lift(entry, mod)
        return mod

    def _lift(self, entry: FusionPattern, mod: ir.IRModule) -> ir.IRModule:
        attrs: dict[str, Any] = {"Composite": entry.name}
        attrs |= {"Codegen": entry.name.partition(".")[0]} if self.annotate_codegen else {"Primitive": True}

        def lift(func: ir.Expr) -> ir.Expr:
            binds = self.bind_constants
            return lift_matches(entry.pattern, func, entry.accepts, lambda _: attrs, bind_constants=binds)

        lifted: ir.IRModule = edit_program(mod, lift)
        emitter = ir.Emitter(lifted)
        known: dict[int, list[tuple[ir.Function, ir.GlobalVar]]] = {}

        def hoist(_: ir.Emitter, binding: ir.Binding) -> ir.Expr | None:
            call = binding.value
            if not (
                isinstance(call, ir.Call) and isinstance(call.op, ir.Function) and call.op.attrs == attrs
            ):
                return None
            func, args = closed_call(call.op, call.args)
            func = ir.rewrite_bindings(func)
            alike = known.setdefault(ir.structural_hash(func), [])
            callee = next((name for other, name in alike if ir.structural_equal(func, other)), None)
            if callee is None:
                callee = emitter.add_func(func, _name(func))
                alike.append((func, callee))
            return ir.Call(callee, args)

        for name, func in lifted.functions.items():
            if isinstance(func, ir.Function) and func is not mod[name] and not is_sealed(func):
                emitter.functions[name] = ir.rewrite_bindings(func, hoist, emitter)
        return emitter.get()


def _name(func: ir.Function) -> str:
    calls = [b.value for b in func.seq.bindings if isinstance(b.value, ir.Call) and b.value.op_name]
    parts = ["fused", *(f"relax.{call.op_name}" for call in calls), func.attrs.get("Codegen")]
    return "_".join(filter(None, parts)).replace(".", "_")[:120]
