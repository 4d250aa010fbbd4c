"""`SetupTrainer`: from a model to the functions that train it, with its weights as state."""

from collections.abc import Sequence
from typing import cast

from relax import dtypes, ir, op, sym
from relax.errors import InputError
from relax.transform import Pass, PassContext, module_pass
from relax_nn.gradient.adjoint import Gradient
from relax_nn.training.backbone import NAME, Backbone, copies, without_updates
from relax_nn.training.loss import Loss
from relax_nn.training.optimizer import Optimizer, Step

STEPS, LEARNING_RATE = "optimizer.steps", "optimizer.learning_rate"
"""The names of two states. That of a moment is "optimizer.KIND.WEIGHT"."""
_NOTHING_TO_TRAIN = "the model has no weight left to train"


def _trainable(backbone: Backbone) -> list[ir.Var]:
    """The weights to train. PyTorch names them, but an ONNX file does not tell them from other constants."""
    func, floats = backbone.func, [weight for weight in backbone.weights if dtypes.is_float(weight.dtype)]
    if "trainable_params" in func.attrs:
        return [weight for weight in floats if weight.name_hint in func.attrs["trainable_params"]]
    norms = (x for x in ir.post_order(func) if isinstance(x, ir.Call) and x.op_name == "nn.batch_norm")
    statistics = {operand for call in norms for operand in call.args[3:5]}
    if backbone.values:  # in an imported model, a scalar is an epsilon or a fixed factor
        floats = [weight for weight in floats if weight.shape]
    return [weight for weight in floats if weight not in statistics]


def _computed(builder: ir.BlockBuilder, expr: ir.Expr) -> ir.Expr:
    """What `expr` stands for, looking through variables and tuples."""
    value = builder.value_of(expr)
    if isinstance(value, ir.TupleGetItem):
        whole = _computed(builder, value.tuple_value)
        return _computed(builder, whole[value.index]) if isinstance(whole, ir.Tuple) else value
    return value


def _read(builder: ir.BlockBuilder, params: Sequence[ir.Var]) -> list[ir.Expr]:
    return [builder.emit(op.read_state(param.name_hint, param.ty or ir.ObjectType())) for param in params]


@module_pass(name="SetupTrainer")
class SetupTrainer:
    """Give a module the functions "update", which is one whole step of training, and "predict".

    `loss_args` are the types of the loss's arguments, predictions first; by default the loss chooses. Weights
    whose names match a pattern in `freeze` are not changed, nor are those that no gradient reaches.
    """

    def __init__(
        self,
        loss: Loss,
        optimizer: Optimizer,
        loss_args: Sequence[ir.Type] | None = None,
        legalize: bool = True,  # TVM's; relax.build lowers the operators either way
        *,
        freeze: Sequence[str] = (),
    ) -> None:
        if not isinstance(loss, Loss) or not isinstance(optimizer, Optimizer):
            raise InputError(f"training needs a Loss and an Optimizer, not {loss!r} and {optimizer!r}")
        self.loss, self.optimizer, self.loss_args = loss, optimizer, loss_args
        self.freeze = [freeze] if isinstance(freeze, str) else list(freeze)

    def _trained(self, backbone: Backbone) -> list[ir.Var]:
        frozen = backbone.matching(self.freeze, "freeze")
        if not (trained := [weight for weight in _trainable(backbone) if weight not in frozen]):
            raise InputError(_NOTHING_TO_TRAIN)
        return trained

    def _targets(self, backbone: Backbone) -> list[ir.Var]:
        """The parameters by which a step takes what the loss compares the outputs with."""
        count = self.loss.num_backbone_outputs
        if self.loss_args is not None:
            types = list(self.loss_args[count:])
        else:
            known = set(ir.bound_symbols(*(param.ty for param in backbone.inputs)))
            outputs = ir.fields_of(backbone.func.ret_ty or ir.ObjectType())[:count]
            if not all(isinstance(ty, ir.TensorType) and ty.dims is not None for ty in outputs):
                raise InputError(f"the loss cannot tell its targets' types from {outputs}; give loss_args")
            types = self.loss.target_types(*outputs)  # type: ignore[arg-type]
            # A size that the model computes from data has no value yet when the step is called.
            types = [ty.map_dims(lambda d: d if sym.free_vars(d) <= known else None) for ty in types]
        return [ir.Var(f"target{index or ''}", ty) for index, ty in enumerate(types)]

    def _adjoint(
        self, mod: ir.IRModule, backbone: Backbone, targets: list[ir.Var], trained: list[ir.Var]
    ) -> ir.IRModule:
        """A module in which "loss_adjoint" takes the model's parameters and then the targets.

        It gives `((loss, *next buffers), gradients)`.
        """
        builder, params, targets = ir.BlockBuilder(mod), copies(backbone.func.params), copies(targets)
        with builder.function("loss", [*params, *targets]):
            with builder.dataflow():
                outputs, buffers = backbone.called(builder, params)
                value = self.loss.forward(*outputs[: self.loss.num_backbone_outputs], *targets)
                result = builder.emit_output([value, *buffers])
            builder.emit_func_output(result)
        wanted = [params[backbone.func.params.index(weight)] for weight in trained]
        return cast(Pass, Gradient("loss", wanted))(builder.get())  # module_pass made the class a pass

    def _optimize(self, builder: ir.BlockBuilder, weights: dict[str, ir.Expr], gradients: ir.Expr) -> None:
        """Emit the optimiser's step, which updates the state of each of `weights` and of its moments."""
        number = builder.emit(op.read_state(STEPS, ir.TensorType((), "int64")) + 1)
        first_rate = ir.const(self.optimizer.lr, "float64")
        rate = op.read_state(LEARNING_RATE, ir.TensorType((), "float64"), first_rate)
        step = Step(builder.emit(op.astype(number, "float64")), builder.emit(rate))
        builder.emit(op.update_state(STEPS, number))
        # As in PyTorch, a weight that the loss does not depend on is not even decayed.
        reached = {
            name: gradient
            for name, gradient in zip(weights, gradients)
            if getattr(_computed(builder, gradient), "op", None) is not op.zeros_like
        }
        if not reached:
            raise InputError(f"{_NOTHING_TO_TRAIN}: no gradient of the loss reaches any")
        for name, gradient in reached.items():
            weight = weights[name]
            names = [f"optimizer.{kind}.{name}" for kind in self.optimizer.moments]
            moments = [op.read_state(moment, self.optimizer.moment_type(weight)) for moment in names]
            for state, value in zip([name, *names], self.optimizer.stepped(step, weight, gradient, *moments)):
                builder.emit(op.update_state(state, value))

    def transform_module(self, mod: ir.IRModule, ctx: PassContext) -> ir.IRModule:
        backbone = Backbone.of(mod)
        trained, targets = self._trained(backbone), self._targets(backbone)
        held = [*backbone.weights, *backbone.buffers]  # as state
        differentiated = self._adjoint(mod, backbone, targets, trained)
        builder = ir.BlockBuilder(differentiated)

        with builder.function("update", [*(inputs := copies(backbone.inputs)), *targets]):
            with builder.dataflow():
                values = dict(zip(held, _read(builder, held)))
                args = [*inputs, *values.values(), *targets]
                (loss, *buffers), gradients = ir.inline_call(builder, differentiated["loss_adjoint"], args)
                for buffer, value in zip(backbone.buffers, buffers):
                    builder.emit(op.update_state(buffer.name_hint, value))
                self._optimize(builder, {weight.name_hint: values[weight] for weight in trained}, gradients)
                result = builder.emit_output(loss)
            builder.emit_func_output(result)

        with builder.function("predict", inputs := copies(backbone.inputs)):
            with builder.dataflow():
                outputs, _ = backbone.called(builder, [*inputs, *_read(builder, held)])
                result = builder.emit_output(outputs[0] if len(outputs) == 1 else outputs)
            builder.emit_func_output(result)

        built = builder.get()
        functions = {**built.functions, "predict": without_updates(built["predict"], built)}
        kept = ir.remove_unused_functions(built.with_functions(functions), ["update", "predict"])
        # The trainer reads the first weights from the model, and makes the module for deployment from it.
        return kept.with_attr(NAME, mod)
