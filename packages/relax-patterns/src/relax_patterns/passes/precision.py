"""`ToMixedPrecision`: matmuls, convolutions and attention on 16-bit operands."""

from collections.abc import Sequence

import numpy as np

from relax import dtypes, ir
from relax.errors import PassError
from relax.plugins import suggestion
from relax.transform import PassContext, function_pass
from relax_patterns.passes.operators import CONVOLUTIONS, VIEWS, is_concrete, is_tensor

_NARROWED = {"matmul": 2, "linear": 2, "nn.dense": 2, "nn.attention": 3, **dict.fromkeys(CONVOLUTIONS, 2)}
"""The operators that gain from 16 bits, and how many of their first operands take them."""

_EXACT = (
    *(*VIEWS, "expand_dims", "squeeze", "flatten", "strided_slice", "take", "nn.relu", "negative", "abs"),
    *(f"nn.max_pool{rank}d" for rank in (1, 2, 3)),
)
"""Operators that commute with rounding, so that a cast may move before them."""


class _Narrowing:
    """The sweep over one function. Every old variable keeps its type; casts between them do the rest."""

    def __init__(self, mod: ir.IRModule, narrow: str, accumulator: str) -> None:
        self.emitter, self._narrow, self._accumulator = ir.Emitter(mod), narrow, accumulator
        self._block: object = None
        self._casts: dict[ir.Expr, ir.Expr] = {}
        self._local: set[ir.Expr] = set()
        self._constants: dict[ir.Expr, ir.Constant | None] = {}

    def _constant(self, constant: ir.Constant) -> ir.Constant | None:
        """The constant in 16 bits, unless a value would overflow."""
        if constant not in self._constants:
            with np.errstate(over="ignore"):
                data = constant.data.astype(dtypes.to_numpy(self._narrow))
            fits = np.array_equal(np.isfinite(data), np.isfinite(constant.data))
            self._constants[constant] = ir.Constant(data) if fits else None
        return self._constants[constant]

    def _narrowed(self, expr: ir.Expr, depth: int = 8) -> ir.Expr | None:
        if expr in self._casts:
            return self._casts[expr]
        # Only values of this block are looked at, since their operands are in reach.
        value = self.emitter.lookup_binding(expr) if expr in self._local else None
        if isinstance(source := self.emitter.value_of(expr), ir.Constant):
            return self._constant(source)
        result: ir.Expr | None = expr.astype(self._narrow)
        if isinstance(value, ir.Call) and value.args and is_tensor(value.args[0]):
            if value.op_name == "astype" and value.args[0].dtype == self._narrow:
                result = value.args[0]
            elif depth and value.op_name in _EXACT and self._is_free(value.args[0], depth):
                inner = self._narrowed(value.args[0], depth - 1)
                result = inner and value.replace(args=[inner, *value.args[1:]])
        if result is not None:
            result = self._casts[expr] = self.emitter.operand(result)
        return result

    def _is_free(self, expr: ir.Expr, depth: int) -> bool:
        """Whether `expr` can be had in 16 bits without a cast at run time."""
        value = self.emitter.value_of(expr)
        if isinstance(value, ir.Constant) or expr in self._casts:
            return True
        if not depth or not isinstance(value, ir.Call) or expr not in self._local:
            return False
        if value.op_name == "astype":
            return is_tensor(value.args[0]) and value.args[0].dtype == self._narrow
        return value.op_name in _EXACT and self._is_free(value.args[0], depth - 1)

    def visit(self, emitter: ir.Emitter, binding: ir.Binding) -> ir.Expr | None:
        if emitter.scope.blocks[-1] is not self._block:
            self._block, self._casts, self._local = emitter.scope.blocks[-1], {}, set()
        self._local.add(binding.var)
        call = binding.value
        if isinstance(binding, ir.MatchCast) or not isinstance(call, ir.Call):
            return None
        count = _NARROWED.get(call.op_name or "", 0)
        if (
            not count
            or not is_concrete(call)
            or {call.dtype, *(a.dtype for a in call.args[:count])} != {"float32"}
        ):
            return None
        operands = [narrow for arg in call.args[:count] if (narrow := self._narrowed(arg)) is not None]
        if len(operands) < count:
            return None
        if call.op_name == "nn.attention":
            return call.replace(args=[*operands, *call.args[count:]]).astype("float32")
        result: ir.Expr = call.replace(args=operands, out_dtype=self._accumulator)
        result = result if self._accumulator == "float32" else result.astype("float32")
        return result + call.args[count] if len(call.args) > count else result


@function_pass(name="ToMixedPrecision")
class ToMixedPrecision:
    """Round the float32 operands of matmuls, convolutions and attention to 16 bits. This loses accuracy.

    `dtype` is "float16" or "bfloat16". Sums are kept in float32, and so is all other arithmetic. `out_dtype`
    is the type that the products are stored in. The parameters named in `fp16_input_names` become 16-bit.
    A call whose weights would overflow is left alone.
    """

    def __init__(
        self,
        out_dtype: str = "float32",
        fp16_input_names: Sequence[str] | None = None,
        dtype: str = "float16",
    ) -> None:
        if dtype not in ("float16", "bfloat16"):
            raise PassError(f"ToMixedPrecision: dtype must be float16 or bfloat16, not {dtype}")
        if out_dtype not in ("float32", dtype):
            raise PassError(f"ToMixedPrecision: out_dtype must be float32 or {dtype}, not {out_dtype}")
        self._narrow, self._accumulator, self._inputs = dtype, out_dtype, tuple(fp16_input_names or ())

    def _with_narrow_inputs(self, func: ir.Function) -> ir.Function:
        params, casts = list(func.params), []
        for position, param in enumerate(func.params):
            if (
                param.name_hint in self._inputs
                and isinstance(param.ty, ir.TensorType)
                and param.dtype == "float32"
            ):
                params[position] = ir.Var(param.name_hint, ir.TensorType(param.ty.dims, self._narrow))
                casts.append(ir.VarBinding(param, params[position].astype("float32")))
        if not casts:
            return func
        first, *rest = func.seq.blocks or [ir.BindingBlock([])]
        return func.replace(
            params=params, body=ir.SeqExpr([type(first)([*casts, *first.bindings]), *rest], func.seq.body)
        )

    def transform_function(self, func: ir.Function, mod: ir.IRModule, ctx: PassContext) -> ir.Function:
        entries = [mod[name] for name in mod.entry_points()]
        names = [param.name_hint for entry in entries for param in entry.params]
        for name in set(self._inputs).difference(names):
            raise PassError(f"ToMixedPrecision: there is no input '{name}'{suggestion(name, names)}")
        func = self._with_narrow_inputs(func) if func in entries else func
        sweep = _Narrowing(mod, self._narrow, self._accumulator)
        return ir.remove_unused(ir.rewrite_bindings(func, sweep.visit, sweep.emitter))
