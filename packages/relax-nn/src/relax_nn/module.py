"""Modules: trees of parameters with a `forward` that builds graph expressions."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from relax import dtypes, ir
from relax.errors import ModelError
from relax_nn import weight_files
from relax_nn.effects import Effect
from relax_nn.exporting import Weights, exported
from relax_nn.jitting import Jitted
from relax_nn.spec import ModuleSpec
from relax_nn.tensors import Parameter

_Member = TypeVar("_Member", Parameter, Effect)
Spec = Mapping[str, Any] | ModuleSpec
"""For each method to export, the specs of its arguments by name."""
_NAMES_SHOWN = 8
"""The most names of parameters that an error lists."""


def _members(value: Any, kind: type[_Member], path: str = "") -> Iterator[tuple[str, _Member]]:
    """The parameters or the effects in `value`, by their dotted names."""
    if isinstance(value, kind):
        yield path, value
    elif isinstance(value, Module | dict | list | tuple):
        inner = value.members() if isinstance(value, Module) else value
        for key, member in inner.items() if isinstance(inner, Mapping) else enumerate(inner):
            yield from _members(member, kind, f"{path}.{key}" if path else str(key))


def _convert(value: Any, dtype: str | None) -> None:
    if isinstance(value, Module | Parameter | Effect):
        value.to(dtype)
    elif isinstance(value, dict | list | tuple):
        for member in value.values() if isinstance(value, dict) else value:
            _convert(member, dtype)


def _listed(names: Sequence[str]) -> str:
    shown = ", ".join(names[:_NAMES_SHOWN])
    return f"{shown} and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else shown


class Module:
    """The base of layers and models. Attributes hold its parameters and modules, in lists and dicts too."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no method `forward`")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run `forward`. Inside `bb.function` its result is bound at once, and elsewhere it stays nested."""
        result, builder = self.forward(*args, **kwargs), ir.BlockBuilder.current()
        return builder.operand(result) if builder and isinstance(result, ir.Expr) else result

    def members(self) -> Mapping[str, Any]:
        """The values among which parameters, effects and other modules are looked for, by name."""
        return vars(self)

    def named_parameters(self, prefix: str = "") -> list[tuple[str, Parameter]]:
        """Each parameter once, under its first dotted name, in the order they were made attributes."""
        names: dict[Parameter, str] = {}
        for name, parameter in _members(self, Parameter):
            names.setdefault(parameter, prefix + name)
        return [(name, parameter) for parameter, name in names.items()]

    def parameters(self) -> list[Parameter]:
        """Each parameter once, in the order of `named_parameters`."""
        return [parameter for _, parameter in self.named_parameters()]

    def state_dict(self, prefix: str = "", destination: dict[str, Any] | None = None) -> dict[str, Parameter]:
        """The parameters by their dotted names."""
        destination = {} if destination is None else destination
        destination.update(self.named_parameters(prefix))
        return destination

    def to(self, dtype: str | None = None) -> Self:
        """Hold all float parameters and caches as `dtype` from now on."""
        _convert(dict(self.members()), dtype)
        if dtype is not None and isinstance(vars(self).get("dtype"), str):  # TVM's models rely on this
            vars(self)["dtype"] = dtype
        return self

    def initialize(self, seed: int | np.random.Generator = 0) -> Self:
        """Give every parameter its starting value."""
        rng = np.random.default_rng(seed)
        for parameter in self.parameters():
            start = parameter.init(rng, parameter.fixed_shape())
            parameter.data = np.asarray(start).astype(dtypes.to_numpy(parameter.dtype))
        return self

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True
    ) -> tuple[list[str], list[str]]:
        """Take values by name, and return the missing and the unexpected names, which `strict` refuses.

        A parameter that has several names needs a value under one. If anything is refused, nothing is loaded.
        """
        known = dict(_members(self, Parameter))
        values: dict[Parameter, NDArray[Any]] = {}
        for name in (name for name in state_dict if name in known):
            given = state_dict[name]
            value = known[name].converted(given.data if isinstance(given, Parameter) else given, name)
            first = values.setdefault(known[name], value)
            if first is not value and first.tobytes() != value.tobytes():
                raise ModelError(f"'{name}' is tied to another parameter, but their values differ")
        missing = [name for name, parameter in self.named_parameters() if parameter not in values]
        # PyTorch's batch norms keep a counter that only their training uses.
        unexpected = [
            name for name in state_dict if name not in known and not name.endswith("num_batches_tracked")
        ]
        if strict and (missing or unexpected):
            faults = {"missing": missing, "unexpected": unexpected}
            listed = "; ".join(f"{fault}: {_listed(names)}" for fault, names in faults.items() if names)
            raise ModelError(f"the weights do not fit {type(self).__name__}; {listed}")
        for parameter, value in values.items():
            parameter._own(value)
        return missing, unexpected

    def load_safetensors(
        self, path: str | os.PathLike[str], strict: bool = True
    ) -> tuple[list[str], list[str]]:
        """`load_state_dict` from a safetensors file, the index of a sharded one, or a folder with either."""
        return self.load_state_dict(weight_files.read(path), strict)

    def save_safetensors(self, path: str | os.PathLike[str]) -> None:
        """Write the values of all parameters to one safetensors file."""
        weight_files.write(path, self.weights())

    def _require_values(self) -> None:
        if empty := [name for name, parameter in self.named_parameters() if parameter._data is None]:
            raise ModelError(f"there is no value for {_listed(empty)}; load weights, or call `initialize`")

    def weights(self) -> dict[str, NDArray[Any]]:
        """The value of each parameter, in the order of `parameters`."""
        self._require_values()
        named = self.named_parameters()
        return {name: parameter.data for name, parameter in named if parameter.data is not None}

    def _constants(self) -> Weights:
        self._require_values()
        return {parameter: parameter._constant() for parameter in self.parameters()}

    def _exported(self, spec: Spec, weights: Weights, names: Mapping[str, str], debug: bool) -> ir.IRModule:
        first_names: dict[Effect, str] = {}  # an effect that is shared is one state, under its first name
        for name, effect in _members(self, Effect):
            first_names.setdefault(effect, name)
        effects = {name: effect for effect, name in first_names.items()}
        return exported(ModuleSpec.from_raw(spec, self), weights, effects, names, debug)

    def export(self, spec: Spec, debug: bool = False) -> ir.IRModule:
        """A function for each method in `spec`, with the weights as constants. `forward` becomes `main`."""
        return self._exported(spec, self._constants(), {"forward": "main"}, debug)

    def export_tvm(self, spec: Spec, debug: bool = False, allow_extern: bool = False) -> Any:
        """A module with a function for each method in `spec`, and the named parameters.

        Each function takes the weights after its arguments. `allow_extern` adds a third result, TVM's list of
        C++ modules, which is empty.
        """
        named = self.named_parameters()
        mod = self._exported(spec, {parameter: name for name, parameter in named}, {}, debug)
        return (mod, named, []) if allow_extern else (mod, named)

    def jit(
        self,
        spec: Spec,
        device: Any = "cpu",
        pipeline: Any = None,
        out_format: str = "torch",
        debug: bool = False,
    ) -> Jitted:
        """The methods in `spec`, compiled with the present weights. They give "torch" or "numpy" tensors."""
        return Jitted(self._exported(spec, self._constants(), {}, debug), device, pipeline, out_format)


def init_params(mod: ir.IRModule) -> list[NDArray[Any]]:
    """An array for each `Parameter` that `main` takes: its value, or zeros."""
    return [
        np.zeros(p.fixed_shape(), dtypes.to_numpy(p.dtype)) if p.data is None else p.data
        for p in mod["main"].params
        if isinstance(p, Parameter)
    ]
