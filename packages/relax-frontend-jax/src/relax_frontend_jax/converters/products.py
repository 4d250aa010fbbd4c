"""`dot_general` as a matmul, and `convolution` as ours."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from relax import dtypes, ir, op, sym, te, tir
from relax.op.authoring import spatial_axes
from relax.sym import Dim
from relax_frontend_jax.converters.shapes import padded
from relax_frontend_jax.importer import Imported, Importer, converts
from relax_frontend_jax.program import Node
from relax_frontend_jax.tensors import permuted, reshaped


class _Factor(NamedTuple):
    """An operand of `dot_general`. Its axes are shared with the other (`batch`), `summed` over, or `free`."""

    expr: ir.Expr
    batch: list[int]
    summed: list[int]

    @property
    def free(self) -> list[int]:
        return [axis for axis in range(len(self.expr.shape)) if axis not in (*self.batch, *self.summed)]

    @property
    def sums_last(self) -> bool:
        return self.summed[-1:] == [len(self.expr.shape) - 1]

    def sizes(self, axes: Sequence[int]) -> list[Dim]:
        return [self.expr.shape[axis] for axis in axes]


def _operands(importer: Importer, node: Node, *values: Imported) -> tuple[list[ir.Expr], str | None]:
    """The factors, and the `out_dtype` if the result is of a wider type than they are."""
    factors = list(map(importer.whole, values))
    if node.dtype == "bool":
        return [factor.astype("int32") for factor in factors], None
    same_kind = all(dtypes.is_float(x.dtype) == dtypes.is_float(node.dtype) for x in factors)
    if not same_kind or "bool" in (factor.dtype for factor in factors):
        factors = [factor.astype(node.dtype) for factor in factors]
    return factors, None if {factor.dtype for factor in factors} == {node.dtype} else node.dtype


def _product(left: _Factor, right: _Factor, dtype: str | None) -> ir.Expr:
    """The product, with the batch's axes, then the free ones of `left`, and then those of `right`."""
    batch, rows, columns = left.sizes(left.batch), left.sizes(left.free), right.sizes(right.free)
    depth, other_depth = (sym.product(side.sizes(side.summed)) for side in (left, right))
    b = permuted(right.expr, [*right.batch, *right.summed, *right.free])
    if batch and len(rows) == 2 and len(columns) == 1:
        # This is attention, and the two free axes are the queries and the heads that share a key. Our passes
        # know that as a matmul that broadcasts the keys over those heads. The heads are the shorter axis.
        short, long = sorted(left.free, key=lambda axis: sym.bounds(left.expr.shape[axis])[1])
        a = permuted(left.expr, [*left.batch, short, long, *left.summed])
        a = reshaped(a, [*batch, *left.sizes([short, long]), depth])
        result = op.matmul(a, reshaped(b, [*right.sizes(right.batch), 1, other_depth, *columns]), dtype)
        rank = len(result.shape)
        return result if short < long else permuted(result, [*range(rank - 3), rank - 2, rank - 3, rank - 1])
    a = permuted(left.expr, [*left.batch, *left.free, *left.summed])
    # Without a batch, a matmul takes any number of axes of rows, so those need no reshape.
    a = reshaped(a, [*batch, *(rows if rows and not batch else [sym.product(rows)]), depth])
    b = reshaped(b, [*right.sizes(right.batch), other_depth, sym.product(columns)])
    return reshaped(op.matmul(a, b, dtype), [*batch, *rows, *columns])


@converts("dot_general", "dot")
def _dot(importer: Importer, node: Node, *values: Imported) -> ir.Expr:
    factors, dtype = _operands(importer, node, *values)
    if numbers := node.attrs.get("dot_dimension_numbers"):
        left, right = (
            _Factor(expr, numbers[f"{side}_batching_dimensions"], numbers[f"{side}_contracting_dimensions"])
            for side, expr in zip(("lhs", "rhs"), factors)
        )
    else:  # `dot`, a plain product of matrices or vectors
        left, right = _Factor(factors[0], [], [len(factors[0].shape) - 1]), _Factor(factors[1], [], [0])
    # Weights belong second, where they are packed. So do attention's values, which JAX may write first.
    has_weights_first = isinstance(left.expr, ir.Constant) and not isinstance(right.expr, ir.Constant)
    if has_weights_first or (left.batch and right.sums_last and not left.sums_last):
        batch, columns = len(left.batch), len(left.batch) + len(right.free)
        order = [*range(batch), *range(columns, columns + len(left.free)), *range(batch, columns)]
        result = permuted(_product(right, left, dtype), order)
    else:
        result = _product(left, right, dtype)
    return result.astype("bool") if node.dtype == "bool" else result


class _Axes(NamedTuple):
    """Where a tensor of a convolution has its axes: the batch or the filters, the features, and the space."""

    order: list[int]

    @staticmethod
    def of(numbers: Mapping[str, Any], tensor: str) -> _Axes:
        """Those of the "input", the "kernel" or the "output"."""
        roles = ("output_feature", "input_feature") if tensor == "kernel" else ("batch", "feature")
        leading = [numbers[f"{tensor}_{role}_dimension"] for role in roles]
        return _Axes([*leading, *numbers[f"{tensor}_spatial_dimensions"]])

    @property
    def space(self) -> list[int]:
        return self.order[2:]

    def placed(self, values: Sequence[Any]) -> list[Any]:
        """`values`, which are in the order above, in the tensor's own order."""
        return [values[position] for position in np.argsort(self.order)]

    def layout(self, leading: str) -> str:
        """In the letters of our operators, such as "NHWC"."""
        return "".join(self.placed(leading + spatial_axes(len(self.space))))


def _batches_as_features(data: ir.Expr, axes: _Axes, groups: int) -> ir.Expr:
    """Each group of filters sees its own part of the batch, which is a grouped convolution of the parts."""
    data = permuted(data, axes.order)
    batch, features, *space = data.shape
    parts = reshaped(data, [groups, batch // groups, features, *space])
    side_by_side = permuted(parts, [1, 0, *range(2, len(parts.shape))])
    joined = reshaped(side_by_side, [batch // groups, groups * features, *space])
    return permuted(joined, np.argsort(axes.order).tolist())


def _convolution_of_any_rank(
    data: te.Tensor,
    weight: te.Tensor,
    strides: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    dtype: str,
) -> te.Tensor:
    """The plain formula, for ranks that have no operator. The axes are in the order of `_Axes`."""
    (batch, _, *lengths), (filters, features, *window) = data.shape, weight.shape
    counts = [
        sym.maximum((length - (size - 1) * gap - 1) // step + 1, 0)
        for length, size, gap, step in zip(lengths, window, dilation, strides)
    ]

    def element(row: Dim, filter_: Dim, *position: Dim) -> tir.Expr:
        feature, *taps = (te.reduce_axis(size) for size in (features, *window))
        place = [i * step + tap * gap for i, step, tap, gap in zip(position, strides, taps, dilation)]
        x = data[(row, filter_ // (filters // groups) * features + feature, *place)]
        return te.sum(x.astype(dtype) * weight[(filter_, feature, *taps)].astype(dtype), [feature, *taps])

    return te.compute([batch, filters, *counts], element, "convolution")


def _are_fixed_and_not_negative(amounts: Sequence[Dim]) -> bool:
    """Our convolutions take only such padding."""
    return all(isinstance(amount, int) and amount >= 0 for amount in amounts)


def _spread_and_padded(
    importer: Importer, data: ir.Expr, axes: _Axes, spread: Sequence[int], padding: Sequence[Dim]
) -> ir.Expr:
    """`data` with zeros between its elements and around them, as a step of its own."""
    low, high, between = padding[: len(spread)], padding[len(spread) :], [step - 1 for step in spread]
    amounts = [axes.placed([0, 0, *each]) for each in (low, high, between)]
    return importer.builder.emit_te(padded, data, tir.const(0, data.dtype), *amounts)


@converts("convolution", "dynamic_conv")
def _convolution(importer: Importer, node: Node, x: Imported, w: Imported, *given: Imported) -> Any:
    (data, weight), dtype = _operands(importer, node, x, w)
    attrs, rank = node.attrs, len(x.shape) - 2
    source, kernel, result = (
        _Axes.of(attrs["dimension_numbers"], each) for each in ("input", "kernel", "output")
    )
    strides, spread, dilation = (
        attrs.get(key, [1] * rank) for key in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    amounts = importer.dims(given[0]) if given else np.ravel(attrs.get("padding", [0] * 2 * rank)).tolist()
    padding, groups = amounts[::2] + amounts[1::2], attrs["feature_group_count"]  # all before, then all after
    if reversed_axes := [axis for axis, flag in zip(kernel.space, attrs.get("window_reversal", ())) if flag]:
        weight = op.flip(weight, reversed_axes)
    if attrs["batch_group_count"] > 1:
        groups = attrs["batch_group_count"]
        data = _batches_as_features(data, source, groups)

    if not 1 <= rank <= 3:
        data = permuted(_spread_and_padded(importer, data, source, spread, padding), source.order)
        arguments = data, permuted(weight, kernel.order), strides, dilation, groups, dtype or data.dtype
        product = importer.builder.emit_te(_convolution_of_any_rank, *arguments)
        return permuted(product, np.argsort(result.order).tolist()).astype(node.dtype)

    options = {
        "data_layout": source.layout("NC"),
        "kernel_layout": kernel.layout("OI"),
        "out_layout": None if result == source else result.layout("NC"),
        "dilation": dilation,
        "out_dtype": dtype,
    }
    # Spreading the data out with zeros is how a transposed convolution is spelled. Ours skips the zeros. It
    # pads by the reach of its kernel, and its own padding says how much of that is cut off again.
    reach = [(weight.shape[axis] - 1) * gap for axis, gap in zip(kernel.space, dilation)]
    cuts = [span - amount for span, amount in zip(reach * 2, padding)]
    if max(spread) > 1 and max(strides) == groups == 1 and _are_fixed_and_not_negative([*padding, *cuts]):
        transposed = getattr(op.nn, f"conv{rank}d_transpose")
        return transposed(data, op.flip(weight, kernel.space), spread, cuts, **options)
    if max(spread) > 1 or not _are_fixed_and_not_negative(padding):
        data, padding = _spread_and_padded(importer, data, source, spread, padding), [0] * 2 * rank
    return getattr(op.nn, f"conv{rank}d")(data, weight, strides, padding, groups=groups, **options)
