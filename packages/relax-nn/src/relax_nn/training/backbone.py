"""The model that is trained: which of its function's parameters are inputs, weights and buffers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from relax import ir
from relax.errors import InputError
from relax.plugins import suggestion
from relax.te import Array

NAME = "backbone"
"""TVM's name for the model's function, and ours for the attribute in which a training module keeps it."""


def _is_fixed_tensor(ty: ir.Type | None) -> bool:
    return isinstance(ty, ir.TensorType) and ty.dtype is not None and ty.known is not None and not ty.symbols


def copies(params: Sequence[ir.Var]) -> list[ir.Var]:
    """New variables like these, since no two functions may share a parameter."""
    return [ir.Var(param.name_hint, param.ty) for param in params]


@dataclass(frozen=True)
class Backbone:
    """The function takes inputs, weights and buffers. It gives its outputs and then each buffer's next value.

    Buffers, such as a batch norm's averages, are what TVM calls the model's states.
    """

    name: str
    func: ir.Function
    inputs: Sequence[ir.Var]
    weights: Sequence[ir.Var]
    buffers: Sequence[ir.Var]
    values: Mapping[str, Array]
    """Those of the weights, if an importer has left them in the module."""

    @staticmethod
    def of(mod: ir.IRModule) -> "Backbone":
        """The model in `mod`.

        TVM counts the weights and the buffers in the module's attributes `param_num` and `state_num`. Our
        importers count the inputs in the function's `num_input`.
        """
        names = [name for name in (NAME, "main", "forward") if name in mod] or mod.entry_points()[:1]
        func: Any = ir.normalize_module(mod)[names[0]] if names else None
        if func is None or ("num_input" not in func.attrs and "param_num" not in mod.attrs):
            raise InputError(
                "training needs a function whose weights are parameters. Import the model with "
                "keep_params_in_input=True, export it with export_tvm, or set the attribute num_input"
            )
        last = len(func.params) - mod.attrs.get("state_num", 0)
        first = last - mod.attrs["param_num"] if "param_num" in mod.attrs else func.attrs["num_input"]
        if not 0 <= first <= last:
            raise InputError(f"'{names[0]}' has too few parameters for the counts in its attributes")
        inputs, weights, buffers = func.params[:first], func.params[first:last], func.params[last:]
        for param in func.params[first:]:
            if not _is_fixed_tensor(param.ty):
                raise InputError(f"the weight '{param}' must be a tensor of fixed sizes, not {param.ty}")
        if len({param.name_hint for param in func.params[first:]}) < len(weights) + len(buffers):
            raise InputError(f"two weights of '{names[0]}' have the same name")
        values = {param.name_hint: value.data for param, value in zip(weights, func.attrs.get("params", ()))}
        return Backbone(names[0], func, inputs, weights, buffers, values)

    def matching(self, patterns: Sequence[str], option: str) -> set[ir.Var]:
        """The weights that have one of these names, in which `*` stands for anything."""
        named, found = {weight.name_hint: weight for weight in self.weights}, set[ir.Var]()
        for pattern in patterns:
            if not (names := [name for name in named if name == pattern or fnmatchcase(name, pattern)]):
                raise InputError(
                    f"{option} names '{pattern}', which matches no weight{suggestion(pattern, named)}"
                )
            found.update(named[name] for name in names)
        return found

    def called(self, emitter: ir.Emitter, args: Sequence[ir.Expr]) -> tuple[list[ir.Expr], list[ir.Expr]]:
        """Emit its body on `args`, and give its outputs and the next buffers."""
        result = ir.inline_call(emitter, self.func, args)
        fields = list(result) if isinstance(result.ty, ir.TupleType) else [result]
        outputs = len(fields) - len(self.buffers)
        return fields[:outputs], fields[outputs:]


def without_updates(func: ir.Function, mod: ir.IRModule) -> ir.Function:
    """`func` without its updates of state, as for predicting, which must not change what training learnt."""

    def visit(emitter: ir.Emitter, binding: ir.Binding) -> ir.Expr | None:
        return ir.Tuple([]) if getattr(binding.value, "op_name", None) == "update_state" else None

    return ir.remove_unused(ir.rewrite_bindings(func, visit, ir.Emitter(mod)))
