"""`Trainer`: running the steps, and getting weights and checkpoints in and out."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import relax
from relax import dtypes, ir
from relax.errors import InputError, ModelError
from relax.plugins import suggestion
from relax.runtime import Tensor, VirtualMachine, tensor
from relax.te import Array
from relax_nn import weight_files
from relax_nn.tensors import Parameter
from relax_nn.training import quantization
from relax_nn.training.backbone import NAME, Backbone, copies, without_updates
from relax_nn.training.setup import LEARNING_RATE, STEPS

_CALLS = "optimizer.calls"
"""In a checkpoint, the position in the model's seeded random stream."""
_Values = Sequence[Any] | Mapping[str, Any]


def _listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, list | tuple) else [values]


def _zeros(ty: Any) -> Array:
    return np.zeros(ty.known, dtypes.to_numpy(ty.dtype))


class Trainer:
    """Runs a module from `SetupTrainer`. Without a `vm`, it compiles the module for `target`.

    The weights start with the values that an importer left in the module, or else as zeros.
    """

    def __init__(
        self,
        train_mod: ir.IRModule,
        vm: VirtualMachine | None = None,
        device: relax.runtime.Device | None = None,
        zero_init_param_state: bool = True,  # TVM's; a weight without a value is always 0 here
        *,
        target: str | None = None,
    ) -> None:
        if not isinstance(train_mod, ir.IRModule) or NAME not in train_mod.attrs:
            raise InputError("a Trainer takes the module that SetupTrainer gives")
        self._model: ir.IRModule = train_mod.attrs[NAME]
        self._backbone = Backbone.of(self._model)
        self.vm = vm or VirtualMachine(relax.build(train_mod, target), device)
        self._types: dict[str, Any] = {}
        """The type of all that a run depends on: weights, buffers, moments and the optimiser's counters."""
        self._initial: dict[str, Array] = {}
        """The value of a state until it is first written, if that is not zeros."""
        for call in ir.post_order(train_mod["update"]):
            if isinstance(call, ir.Call) and call.op_name == "read_state":
                self._types[call.attrs.name] = call.ty_args[0]
                if isinstance(initial := call.args[0], ir.Constant):
                    self._initial[call.attrs.name] = initial.data
        for param in (*self._backbone.weights, *self._backbone.buffers):
            self._types[param.name_hint] = param.ty
        self._unused: dict[str, Array] = {}
        """The weights that the compiled functions never read, and so have no state for."""
        self._write(self._backbone.values)

    def update(self, input_instances: Any, targets: Any) -> Tensor:
        """Take one step on a batch, and give the loss before it. Several inputs or targets come as lists."""
        loss: Tensor = self.vm["update"](*_listed(input_instances), *_listed(targets))
        return loss

    def predict(self, *input_instances: Any) -> Any:
        """The model's outputs for these inputs, with the present weights."""
        return self.vm["predict"](*input_instances)

    @property
    def steps(self) -> int:
        """How many steps have been taken."""
        return int(self._read([STEPS])[STEPS])

    @property
    def learning_rate(self) -> float:
        """Setting it takes effect in the next step, with no compile."""
        return float(self._read([LEARNING_RATE])[LEARNING_RATE])

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        if not 0 <= rate < math.inf:
            raise InputError(f"a learning rate is a number from 0 up, not {rate!r}")
        self._write({LEARNING_RATE: np.float64(rate)})

    # Weights and buffers

    def _read(self, names: Sequence[str]) -> dict[str, Array]:
        written = self.vm.state.read(set(names) - set(self._unused))
        held: dict[str, Any] = {**self._initial, **self._unused, **written}
        return {name: held[name] if name in held else _zeros(self._types[name]) for name in names}

    def _write(self, values: Mapping[str, Any]) -> None:
        """Nothing is written unless all of `values` fit."""
        arrays = {}
        for name, value in values.items():
            if (ty := self._types.get(name)) is None:
                raise InputError(f"the model has no weight '{name}'{suggestion(name, self._types)}")
            if isinstance(value, Parameter) and (value := value.data) is None:
                raise InputError(f"the parameter '{name}' has no value; call initialize() on its module")
            arrays[name] = tensor(value).numpy()
            if not ir.covers(ty, given := ir.TensorType(arrays[name].shape, arrays[name].dtype)):
                raise InputError(f"'{name}' is {ty}, and cannot be set to {given}")
        self._unused |= {name: arrays.pop(name) for name in list(arrays) if name not in self.vm.state.names}
        self.vm.state.write(arrays)

    def _load(self, params: Sequence[ir.Var], values: _Values) -> None:
        names = [param.name_hint for param in params]
        if not isinstance(values, Mapping) and len(values) != len(names):
            raise InputError(f"a list must have a value for each of {len(names)} tensors, not {len(values)}")
        self._write(values if isinstance(values, Mapping) else dict(zip(names, values)))

    def _export(self, params: Sequence[ir.Var]) -> dict[str, Tensor]:
        return {name: Tensor(array) for name, array in self._read([p.name_hint for p in params]).items()}

    def load_params(self, params: _Values) -> None:
        """Set some weights by name, as in a `state_dict()`, or all in order."""
        self._load(self._backbone.weights, params)

    def load_states(self, states: _Values) -> None:
        """Set the model's buffers."""
        self._load(self._backbone.buffers, states)

    def export_params(self) -> dict[str, Tensor]:
        """The present weights, by name."""
        return self._export(self._backbone.weights)

    def export_states(self) -> dict[str, Tensor]:
        """The model's present buffers, by name."""
        return self._export(self._backbone.buffers)

    def zero_init_params(self) -> None:
        """Set all weights to 0."""
        self.load_params([_zeros(weight.ty) for weight in self._backbone.weights])

    def zero_init_states(self) -> None:
        """Set all buffers to 0."""
        self.load_states([_zeros(buffer.ty) for buffer in self._backbone.buffers])

    def xaiver_uniform_init_params(self, seed: int | None = None) -> None:
        """Give matrices and filters Glorot's uniform values, and leave vectors. The spelling is TVM's."""
        rng = np.random.default_rng(seed)
        for name, weight in self.export_params().items():
            if len(shape := weight.shape) > 1 and dtypes.is_float(weight.dtype):
                bound = math.sqrt(6 / max((shape[0] + shape[1]) * math.prod(shape[2:]), 1))
                self._write({name: rng.uniform(-bound, bound, shape).astype(weight.numpy().dtype)})

    # Checkpoints and deployment

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Write all that a run depends on, the optimiser's moments too, to a safetensors file."""
        weight_files.write(path, self._read(list(self._types)) | {_CALLS: np.array(self.vm.state.calls)})

    def load_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Go on from `save_checkpoint`, exactly as the run that wrote it would have."""
        saved = dict(weight_files.read(path))
        if differing := sorted(saved.keys() ^ {*self._types, _CALLS}):
            raise ModelError(
                f"{path} is no checkpoint of this model and optimiser: only one has '{differing[0]}'"
            )
        calls = int(saved.pop(_CALLS))
        self._write(saved)
        self.vm.state.write({}, calls=calls)

    def export_module(self) -> ir.IRModule:
        """The model with its present weights as constants, for `relax.compile`.

        What `InsertFakeQuantization` simulated becomes real, so that those products run on integers.
        """
        backbone, builder = self._backbone, ir.BlockBuilder(self._model)
        names = [name for name in self._types if not name.startswith("optimizer.")]
        constants = {name: ir.Constant(array) for name, array in self._read(names).items()}
        inputs = copies(backbone.inputs)
        held = [constants[param.name_hint] for param in (*backbone.weights, *backbone.buffers)]
        attrs = {
            key: value
            for key, value in backbone.func.attrs.items()
            if key not in ("global_symbol", "num_input", "params", "trainable_params")
        }
        with builder.function(name := builder.get_unique_name("deployed"), inputs, attrs):
            with builder.dataflow():
                outputs, _ = backbone.called(builder, [*inputs, *held])
                result = builder.emit_output(outputs[0] if len(outputs) == 1 else outputs)
            builder.emit_func_output(result)

        def visit(emitter: ir.Emitter, binding: ir.Binding) -> ir.Expr | None:
            call = binding.value
            if isinstance(call, ir.Call) and call.op_name == "read_state":
                return constants[call.attrs.name]
            return quantization.made_real(call) if isinstance(call, ir.Call) else None

        mod = ir.remove_unused_functions(builder.get(), [name])
        main = without_updates(ir.rewrite_bindings(mod[name], visit, ir.Emitter(mod)), mod)
        others = {key: func for key, func in mod.functions.items() if key != name}
        return ir.IRModule(others | {"main": main.with_attr("global_symbol", "main")})
