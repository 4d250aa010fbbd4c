"""Operations on a window that slides over a tensor: pooling, running sums, and the gradient of pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from relax import ir, op, sym, te, tir
from relax.sym import Dim
from relax_frontend_jax.converters.formulas import scalar_function
from relax_frontend_jax.converters.reductions import is_identity, reduced_in_loops, reduction_kind
from relax_frontend_jax.converters.shapes import padded, scalar_operand, scalar_value
from relax_frontend_jax.importer import Imported, Importer, converts
from relax_frontend_jax.program import Node


class _Window(NamedTuple):
    """Each field has an entry for each axis of the tensor."""

    sizes: Sequence[Dim]
    strides: Sequence[Dim]
    spread: Sequence[Dim]
    """The distance between the tensor's elements, once padding is put between them."""
    dilation: Sequence[Dim]
    """The distance between the elements that the window reads."""
    low: Sequence[Dim]
    high: Sequence[Dim]
    """The padding before and after the tensor."""

    @staticmethod
    def of(importer: Importer, node: Node, given: Sequence[Imported] = ()) -> _Window:
        """From the node's attributes, or from the operands `given`, which hold them where sizes are open."""
        if given:
            sizes, strides, spread, dilation, padding = map(importer.dims, given)
        else:
            rank = len(node.operands[0].dims)
            keys = "window_dimensions", "window_strides", "base_dilations", "window_dilations"
            sizes, strides, spread, dilation = (node.attrs.get(key, [1] * rank) for key in keys)
            padding = np.ravel(node.attrs.get("padding", [0] * 2 * rank)).tolist()
        return _Window(sizes, strides, spread, dilation, padding[::2], padding[1::2])

    def counts(self, padded_shape: Sequence[Dim]) -> list[Dim]:
        """At how many positions along each axis the window fits."""
        return [
            sym.maximum((length - (size - 1) * gap - 1) // step + 1, 0)
            for length, size, gap, step in zip(padded_shape, self.sizes, self.dilation, self.strides)
        ]

    def place(self, position: Sequence[Dim], tap: Sequence[Dim]) -> tuple[Dim, ...]:
        """The element of the padded tensor that the window at `position` reads as its entry `tap`."""
        return tuple(
            i * step + k * gap for i, step, k, gap in zip(position, self.strides, tap, self.dilation)
        )


def _as_running_total(kind: str, x: ir.Expr, window: _Window) -> Any:
    """A window as long as its axis, padded on one side, is how a cumulative sum or product is spelled."""
    if kind not in ("sum", "prod"):
        return None
    if not all(sym.same(step, 1) for step in (*window.strides, *window.spread, *window.dilation)):
        return None
    extents = list(zip(window.sizes, window.low, window.high))
    axes = [axis for axis, extent in enumerate(extents) if not all(map(sym.same, extent, (1, 0, 0)))]
    if len(axes) != 1:
        return None
    length, running = x.shape[axes[0]], op.cumsum if kind == "sum" else op.cumprod
    for is_reversed, expected in (False, (length, length - 1, 0)), (True, (length, 0, length - 1)):
        if all(map(sym.same, extents[axes[0]], expected)):
            return running(x, axes[0], x.dtype, reverse=is_reversed)
    return None


@converts("reduce_window", "@stablehlo.dynamic_reduce_window")
def _reduce_window(importer: Importer, node: Node, *operands: Imported) -> Any:
    """The operands are the tensors, and then the value that each starts from and is padded with."""
    count = len(node.results)
    inputs, starts = importer.of_one_shape(operands[:count]), operands[count : 2 * count]
    window = _Window.of(importer, node, operands[2 * count :])
    kind, combine = reduction_kind(node), scalar_function(importer, node.regions[0])
    if kind and not is_identity(kind, importer.tensor(starts[0])):
        kind = None
    if kind and (running := _as_running_total(kind, inputs[0], window)) is not None:
        return running

    def reduce_window(inputs: Sequence[te.Tensor], starts: Sequence[Any]) -> Any:
        firsts, gaps = list(map(scalar_value, starts)), [step - 1 for step in window.spread]
        wide = [padded(x, first, window.low, window.high, gaps) for x, first in zip(inputs, firsts)]
        shape = window.counts(wide[0].shape)

        def terms(position: Sequence[Dim], tap: Sequence[Dim]) -> list[tir.Expr]:
            return [x[window.place(position, tap)] for x in wide]

        if kind is None:
            return reduced_in_loops(combine, firsts, shape, window.sizes, terms)
        taps = [te.reduce_axis(size) for size in window.sizes]
        return te.compute(shape, lambda *i: getattr(te, kind)(terms(i, taps)[0], axis=taps), "pool")

    scalars = [scalar_operand(importer, start) for start in starts]
    return importer.builder.emit_te(reduce_window, inputs, scalars)


@converts("select_and_scatter")
def _select_and_scatter(
    importer: Importer, node: Node, x: Imported, source: Imported, start: Imported
) -> Any:
    """The gradient of max pooling. One region chooses an element in each window, and the other adds to it.

    fill the result with `start`
    for each position of the window:
        chosen = its first element inside `x`
        for each later one: choose that instead, unless keeps(x[chosen], x[that])
        result[chosen] = combine(result[chosen], source[position])
    """
    window = _Window.of(importer, node)
    keeps, combine = (scalar_function(importer, region) for region in node.regions)

    def select_and_scatter(x: te.Tensor, source: te.Tensor, start: Any) -> tuple[te.Tensor, ...]:
        def write(b: tir.Builder, out: te.Tensor) -> None:
            with b.parallel(x.shape[:-1]) as row, b.grid(x.shape[-1:]) as last:
                b.store(out, row + last, scalar_value(start))
            with b.grid(source.shape) as position:
                chosen = b.declare(tir.const(-1, "int64"), "chosen")  # an offset into x, or -1 for none yet
                best = b.declare(tir.const(0, x.dtype), "best")
                with b.grid(window.sizes) as tap:
                    at = tuple(i - low for i, low in zip(window.place(position, tap), window.low))
                    is_inside = sym.all_of(sym.all_of([i >= 0, i < n]) for i, n in zip(at, x.shape))
                    with b.when(is_inside), b.when((chosen < 0) | ~keeps(best, x[at])[0]):
                        b.assign(best, x[at])
                        b.assign(chosen, tir.as_expr(sym.ravel(at, x.shape)))
                with b.when(chosen >= 0):
                    place = tuple(sym.unravel(tir.as_index(chosen), x.shape))
                    b.store(out, place, combine(out[place], source[position])[0])

        return te.extern([(x.shape, node.dtype)], write, "select_and_scatter")

    operands = importer.whole(x), importer.whole(source), scalar_operand(importer, start)
    return importer.builder.emit_te(select_and_scatter, *operands)
