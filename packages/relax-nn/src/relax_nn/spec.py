"""The kinds of argument, for `Module.export`: which methods to export, and what each of them takes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from relax import ir
from relax.errors import BuilderError
from relax.ir import TensorType as Tensor

__all__ = ["Int", "MethodSpec", "ModuleSpec", "Object", "Tensor", "Tuple"]

_MODES = ("plain", "packed", "none")


class Int:
    """A size. The method gets the symbol of the argument's name, and a caller passes a shape of one entry."""


@dataclass(frozen=True)
class Object:
    """Any value. The method gets it as `object_type(_expr=value, _name=name)`."""

    object_type: Callable[..., Any]


@dataclass(frozen=True)
class Tuple:
    """Several values. A plain list or tuple of specs means the same."""

    name: str
    elements: Sequence[Any]


def type_of(spec: Any, name: str) -> ir.Type:
    """The type of the parameter `name` that `spec` describes."""
    if spec is int or spec is Int or isinstance(spec, Int):
        return ir.ShapeType([name])
    if isinstance(spec, Tuple | list | tuple):
        parts = spec.elements if isinstance(spec, Tuple) else spec
        return ir.TupleType([type_of(part, f"{name}_{position}") for position, part in enumerate(parts)])
    if isinstance(spec, Object):
        return ir.ObjectType()
    if not isinstance(spec, ir.Type):
        raise BuilderError(
            f"the spec of '{name}' must be an nn.spec.Tensor, Int, Tuple or Object, not {spec!r}"
        )
    return spec


def argument_of(spec: Any, value: ir.Expr, name: str) -> Any:
    """What a method is given for the parameter `value`."""
    if isinstance(spec, Tuple | list | tuple):
        parts = spec.elements if isinstance(spec, Tuple) else spec
        fields = [argument_of(part, value[i], f"{name}_{i}") for i, part in enumerate(parts)]
        return fields if isinstance(parts, list) else tuple(fields)
    if isinstance(spec, Object):
        return spec.object_type(_expr=value, _name=name)
    if isinstance(spec, ir.Type):
        return value
    return next(type_of(spec, name).known_dims())  # the symbol of an `Int`


@dataclass(frozen=True)
class MethodSpec:
    """A method and the specs of its arguments.

    With the `param_mode` "plain" the weights follow the arguments one by one, with "packed" as one tuple, and
    with "none" not at all. TVM's `effect_mode` changes nothing, since effects are state and are never passed.
    """

    method: Callable[..., Any]
    arg_names: Sequence[str]
    arg_specs: Sequence[Any]
    param_mode: str = "plain"
    effect_mode: str = "plain"

    @staticmethod
    def from_raw(spec: Mapping[str, Any] | MethodSpec, method: Callable[..., Any]) -> MethodSpec:
        """From a dict of specs by name, whose entry "$" may hold the modes."""
        if isinstance(spec, MethodSpec):
            return spec
        modes = dict(spec.get("$", {}))
        if not modes.keys() <= {"param_mode", "effect_mode"} or not set(modes.values()) <= set(_MODES):
            raise BuilderError(f"'$' sets param_mode and effect_mode to one of {_MODES}, but is {modes}")
        names = [name for name in spec if name != "$"]
        return MethodSpec(method, names, [spec[name] for name in names], **modes)

    def bound(self) -> inspect.BoundArguments:
        """The method's parameters, each with the name of its spec.

        A spec belongs to the parameter of its name. One that names none takes the next parameter that needs a
        value, and otherwise goes to `*args` or `**kwargs`.
        """
        signature = inspect.signature(self.method)
        parameters, bound = signature.parameters.values(), signature.bind_partial()
        args = next((each.name for each in parameters if each.kind is each.VAR_POSITIONAL), None)
        kwargs = next((each.name for each in parameters if each.kind is each.VAR_KEYWORD), None)
        plain = {each.name: each for each in parameters if each.name not in (args, kwargs)}
        unmatched = [_SpecName(name) for name in self.arg_names if name not in plain]
        for name, parameter in plain.items():
            if name in self.arg_names:
                bound.arguments[name] = _SpecName(name)
            elif parameter.default is parameter.empty:
                if not unmatched:
                    raise BuilderError(f"the spec lacks the argument '{name}' of {self.method.__name__}")
                bound.arguments[name] = unmatched.pop(0)
        if args:
            bound.arguments[args] = tuple(unmatched)
        elif kwargs:
            bound.arguments[kwargs] = {str(name): name for name in unmatched}
        elif unmatched:
            raise BuilderError(f"{self.method.__name__}{signature} has no argument '{unmatched[0]}'")
        bound.apply_defaults()
        return bound

    def ordered(self) -> dict[str, Any]:
        """The specs by name, in the order of the method's parameters."""
        bound, specs = self.bound(), dict(zip(self.arg_names, self.arg_specs, strict=True))
        given = (*bound.args, *bound.kwargs.values())
        return {str(name): specs[name] for name in given if isinstance(name, _SpecName)}

    def call(self, arguments: Mapping[str, Any]) -> Any:
        """Run the method on a value for each spec."""

        def value(given: Any) -> Any:
            return arguments[given] if isinstance(given, _SpecName) else given

        bound = self.bound()
        return self.method(
            *map(value, bound.args), **{key: value(item) for key, item in bound.kwargs.items()}
        )


class _SpecName(str):
    """The name of a spec, told apart from a default value."""


@dataclass(frozen=True)
class ModuleSpec:
    """The methods of a module that are exported."""

    module: Any
    method_names: Sequence[str]
    method_specs: Sequence[MethodSpec]

    @staticmethod
    def from_raw(spec: Mapping[str, Any] | ModuleSpec, module: Any) -> ModuleSpec:
        """From a dict of methods' names and their specs."""
        if isinstance(spec, ModuleSpec):
            return spec
        for name in spec:
            if not callable(getattr(module, name, None)):
                raise BuilderError(f"{type(module).__name__} has no method '{name}' to export")
        methods = [MethodSpec.from_raw(given, getattr(module, name)) for name, given in spec.items()]
        return ModuleSpec(module, list(spec), methods)
