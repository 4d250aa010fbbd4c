"""The layers of a function: its products and look-up tables, with what a method needs to know of each."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property

import numpy as np

from relax import dtypes, ir, sym
from relax.errors import PassError
from relax.plugins import suggestion
from relax_patterns.dpl.rules import scopes
from relax_patterns.passes.constants import Array, array_of
from relax_patterns.passes.operators import CONVOLUTIONS, VIEWS, is_concrete, is_tensor

PACKED_PRODUCTS = ("nn.matmul_nbits", "nn.packed_linear", "nn.scaled_linear")
"""Products whose weights are narrow already."""
_PRODUCTS = ("matmul", "nn.attention", *CONVOLUTIONS, *PACKED_PRODUCTS)

REARRANGING = (*VIEWS, "expand_dims", "squeeze", "flatten", "strided_slice")
"""Operators whose result is made of elements of their one tensor operand."""

_MIN_TABLE_SIZE = 1 << 12
"""The fewest elements of a table that is rounded. Fewer save nothing worth their error. An estimate."""
_SAMPLED_ROWS = 16
"""How many rows of a table are read to tell what it holds."""


class Dataflow:
    """What each variable of a function is bound to, and what uses it."""

    def __init__(self, func: ir.Function) -> None:
        self.func = func
        self.values: dict[ir.Expr, ir.Expr] = {}
        self.users: dict[ir.Expr, list[ir.Expr]] = defaultdict(list)
        """The variables whose values use a variable. A body that gives it as a result is a user too."""
        for seq in scopes(func):
            for binding in seq.bindings:
                if isinstance(binding, ir.VarBinding):
                    self.values[binding.var] = binding.value
                for var in ir.used_vars(binding.value):
                    self.users[var].append(binding.var)
            for var in ir.used_vars(seq.body):
                self.users[var].append(seq)

    def value_of(self, expr: ir.Expr) -> ir.Expr:
        while expr in self.values:
            expr = self.values[expr]
        return expr

    def call_of(self, expr: ir.Expr, *names: str) -> ir.Call | None:
        """The call that computes `expr`, if it is of one of these operators."""
        value = self.value_of(expr)
        return value if isinstance(value, ir.Call) and value.op_name in names else None

    def source_of(self, expr: ir.Expr) -> ir.Expr:
        """The tensor of which `expr` is a view."""
        while view := self.call_of(expr, *REARRANGING):
            expr = view.args[0]
        return expr

    @cached_property
    def before_products(self) -> set[ir.Expr]:
        """The variables that some product depends on. All those of branches and loops count as such."""
        found = set(self.values) - {binding.var for binding in self.func.seq.bindings}
        for binding in reversed(self.func.seq.bindings):
            if binding.var in found or binding.value.regions or self.call_of(binding.var, *_PRODUCTS):
                found.update(ir.used_vars(binding.value))
        return found

    @cached_property
    def after_state(self) -> set[ir.Expr]:
        """The variables that depend on earlier calls of the function."""
        pending = [var for var in self.values if self.call_of(var, "read_state", "call_number")]
        # The result of a branch or a loop counts as a user of all that is bound inside it.
        holder: dict[ir.Expr, ir.Expr] = {
            inner.var: var
            for var, value in self.values.items()
            for region in value.regions
            for inner in region.body.bindings
        }
        found: set[ir.Expr] = set()
        while pending:
            if (var := pending.pop()) not in found:
                found.add(var)
                pending += [*self.users.get(var, ()), holder.get(var, var)]
        return found


@dataclass(frozen=True, eq=False)
class Layer:
    """A call that may compute in fewer bits. Users know it by any of its `names`, and first by the first."""

    var: ir.Var
    call: ir.Call
    names: tuple[str, ...]
    flow: Dataflow

    @property
    def operator(self) -> str:
        return str(self.call.op_name)

    @property
    def is_table(self) -> bool:
        return self.operator == "take"

    @property
    def is_convolution(self) -> bool:
        return self.operator in CONVOLUTIONS

    @property
    def data(self) -> ir.Expr:
        """The operand that is multiplied by the weights."""
        return self.call.args[0]

    @cached_property
    def weight(self) -> Array | None:
        """The table, or a product's second operand, if it is constant."""
        return array_of(self.flow.value_of, self.call.args[0 if self.is_table else 1])

    @cached_property
    def filters(self) -> Array | None:
        """The weights as (outputs, input channels, *taps), if each output has constant weights of its own."""
        if self.weight is None or not self.weight.size:
            return None
        if self.operator == "matmul":
            return self.weight.T if self.weight.ndim == 2 else None
        if not self.is_convolution or self.operator.endswith("transpose"):
            return None
        attrs = self.call.attrs
        if not (attrs.data_layout + attrs.kernel_layout + (attrs.out_layout or "")).isalpha():
            return None  # a blocked layout
        axes = "OI" + "".join(axis for axis in "DHW" if axis in attrs.kernel_layout)
        return self.weight.transpose([attrs.kernel_layout.index(axis) for axis in axes])

    @property
    def channel_axis(self) -> int:
        """The axis of `data` that the input channels of `filters` run along."""
        return (
            int(self.call.attrs.data_layout.index("C")) if self.is_convolution else len(self.data.shape) - 1
        )

    @property
    def groups(self) -> int:
        return int(self.call.attrs.groups) if self.is_convolution else 1

    @property
    def channels(self) -> int:
        """The input channels of a layer that has `filters`. The data's own size may be a symbol."""
        assert self.filters is not None
        return int(self.filters.shape[1]) * self.groups

    @property
    def is_depthwise(self) -> bool:
        if self.groups == 1:
            return False
        channels = self.data.shape[self.channel_axis] if self.filters is None else self.channels
        return sym.same(channels, self.groups)

    @property
    def terms(self) -> float:
        """How many products each result adds up. A number that is not known yet counts as infinite."""
        if self.filters is not None:
            return math.prod(self.filters.shape[1:])
        depth = self.data.shape[-1]
        return depth if isinstance(depth, int) and not self.is_convolution else math.inf

    @property
    def is_last(self) -> bool:
        """Whether this is an output layer, whose errors no later sum averages out."""
        return self.var not in self.flow.before_products


def _is_embedding(flow: Dataflow, var: ir.Var, call: ir.Call) -> bool:
    """Whether a `take` looks up rows of features. The cosines of a rotary embedding are factors instead."""
    table = array_of(flow.value_of, call.args[0])
    if table is None or table.ndim != 2 or table.size < _MIN_TABLE_SIZE:
        return False
    if call.attrs.axis not in (0, -2) or call.attrs.mode != "fast":
        return False
    sample = table[:: -(-len(table) // _SAMPLED_ROWS)].astype(np.float64)
    if sample.any() and (sample == np.round(sample)).all():
        return False  # whole numbers are ids or counts, for which a near value is no use
    views: list[ir.Expr] = [var]
    for view in views:
        for user in flow.users[view]:
            product = flow.call_of(user, "multiply")
            if product and all(array_of(flow.value_of, arg) is None for arg in product.args):
                return False
            if flow.call_of(user, *REARRANGING, "concat") and user not in views:
                views.append(user)
    return True


def layers_of(func: ir.Function) -> list[Layer]:
    """The layers of a normal function in which `linear` is spelled as a matmul."""
    flow, found, counts = Dataflow(func), [], Counter[str]()
    for var, call in flow.values.items():
        if not isinstance(call, ir.Call) or call.op_name not in (*_PRODUCTS, "take") or not is_concrete(call):
            continue
        assert isinstance(var, ir.Var)
        floats = call.args[: 1 if call.op_name in ("take", *PACKED_PRODUCTS) else 2]
        if not all(is_tensor(x) and dtypes.is_float(x.dtype) for x in (call, *floats)):
            continue
        if call.op_name != "take" or _is_embedding(flow, var, call):
            kind = str(call.op_name).removeprefix("nn.")
            found.append(Layer(var, call, (*var.origin, f"{kind}#{counts[kind]}"), flow))
            counts[kind] += 1
    return found


def named(layers: Sequence[Layer], patterns: Sequence[str]) -> set[Layer]:
    """The layers that have one of these names, in which `*` stands for anything."""
    found = set()
    for pattern in patterns:
        glob = pattern.replace("[", "[[]")  # brackets are common in names, so they are taken literally
        matches = {layer for layer in layers if any(fnmatchcase(name, glob) for name in layer.names)}
        if not matches:
            hint = suggestion(pattern, [name for layer in layers for name in layer.names]) or "."
            raise PassError(
                f"cannot keep {pattern!r} wide, since no product or table has that name{hint} "
                "`relax check --precision` lists the layers"
            )
        found |= matches
    return found
