"""`AppendLoss`, for a step of training that is put together by hand, as in TVM."""

from relax import ir
from relax.errors import InputError
from relax.transform import PassContext, module_pass
from relax_nn.training.backbone import copies


@module_pass(name="AppendLoss")
class AppendLoss:
    """Add a function that gives the first `num_backbone_outputs` of `func_name` to `loss_function`.

    It takes the parameters of `func_name`, and then the loss's other ones. It returns the loss, and after it
    any further outputs. Its name is `<func_name>_loss`, unless `new_func_name` is given.
    """

    def __init__(
        self,
        func_name: str,
        loss_function: ir.Function,
        num_backbone_outputs: int = 1,
        new_func_name: str | None = None,
    ) -> None:
        self.name, self.loss, self.count = func_name, loss_function, num_backbone_outputs
        self.new_name = new_func_name or f"{func_name}_loss"

    def transform_module(self, mod: ir.IRModule, ctx: PassContext) -> ir.IRModule:
        if self.new_name in mod:
            raise InputError(f"the module already has a function '{self.new_name}'")
        model, builder = mod[self.name], ir.BlockBuilder(mod)
        params, targets = copies(model.params), copies(self.loss.params[self.count :])
        with builder.function(self.new_name, [*params, *targets]):
            with builder.dataflow():
                result = ir.inline_call(builder, model, params)
                outputs = list(result) if isinstance(result.ty, ir.TupleType) else [result]
                if not 0 < self.count <= min(len(outputs), len(self.loss.params)):
                    raise InputError(f"the loss cannot take {self.count} outputs of '{self.name}'")
                loss = ir.inline_call(builder, self.loss, [*outputs[: self.count], *targets])
                others = outputs[self.count :]
                output = builder.emit_output([loss, *others] if others else loss)
            builder.emit_func_output(output)
        return builder.get()
