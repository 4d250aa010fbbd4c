"""Reading and writing at positions that come from data.

A read that would leave its tensor moves back inside it, and so does a `dynamic_update_slice`. A scatter skips
such a window whole, as XLA does.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from relax import ir, op, sym, te, tir
from relax.sym import Dim
from relax_frontend_jax.converters.formulas import scalar_function
from relax_frontend_jax.converters.shapes import sliced
from relax_frontend_jax.importer import Imported, Importer, converts
from relax_frontend_jax.program import Node
from relax_frontend_jax.sizes import Sizes


def _as_index(value: tir.Expr | Dim) -> Dim:
    if isinstance(value, tir.Expr) and value.dtype == "uint64":  # a huge one must not become negative
        value = tir.min(value, 1 << 62)
    return tir.as_index(value)


def clamped(start: tir.Expr | Dim, size: Dim, window: Dim) -> Dim:
    """`start`, moved so that `window` elements from it on lie within `size`."""
    return sym.maximum(sym.minimum(_as_index(start), size - window), 0)


def _require_room(importer: Importer, sizes: Sequence[Dim], windows: Sequence[Dim]) -> None:
    fits = sym.all_of(window <= size for window, size in zip(windows, sizes))
    importer.require(fits, f"a slice of {tuple(windows)} does not fit into a tensor of {tuple(sizes)}")


def _starts(importer: Importer, values: Sequence[Imported]) -> list[Any]:
    """Scalars for a kernel: a size where it is known, and else a tensor."""
    return [value.items.item() if isinstance(value, Sizes) else importer.whole(value) for value in values]


def _corner(starts: Sequence[Any], sizes: Sequence[Dim], windows: Sequence[Dim]) -> list[Dim]:
    """The first element of a window, from what `_starts` gave."""
    scalars = [start[()] if isinstance(start, te.Tensor) else start for start in starts]
    return list(map(clamped, scalars, sizes, windows))


def _window(importer: Importer, x: Imported, starts: Sequence[Any], sizes: Sequence[Dim]) -> Any:
    """The part of `x` that has `sizes` from `starts` on. It is a plain slice if no start comes from data."""
    _require_room(importer, x.shape, sizes)
    if not any(isinstance(start, ir.Expr) for start in starts):
        corner = _corner(starts, x.shape, sizes)
        return sliced(importer.whole(x), corner, [a + n for a, n in zip(corner, sizes)], [1] * len(sizes))

    def dynamic_slice(x: te.Tensor, starts: Sequence[Any]) -> te.Tensor:
        corner = _corner(starts, x.shape, sizes)
        return te.compute(sizes, lambda *i: x[tuple(a + k for a, k in zip(corner, i))], "slice")

    return importer.builder.emit_te(dynamic_slice, importer.whole(x), list(starts))


@converts("dynamic_slice")
def _dynamic_slice(importer: Importer, node: Node, x: Imported, *starts: Imported) -> Any:
    return _window(importer, x, _starts(importer, starts), node.attrs["slice_sizes"])


@converts("dynamic_update_slice")
def _update_slice(importer: Importer, node: Node, x: Imported, update: Imported, *starts: Imported) -> Any:
    _require_room(importer, x.shape, update.shape)

    # In this form, the buffer pass sees that a loop which carries `x` can write just the window.
    def update_slice(x: te.Tensor, update: te.Tensor, starts: Sequence[Any]) -> te.Tensor:
        def element(*i: Dim) -> tir.Expr:
            at = [index - start for index, start in zip(i, _corner(starts, x.shape, update.shape))]
            inside = sym.all_of(sym.all_of([k >= 0, k < size]) for k, size in zip(at, update.shape))
            return tir.if_then_else(inside, update[tuple(at)], x[i])

        return te.compute(x.shape, element, "update_slice")

    arguments = importer.whole(x), importer.whole(update), _starts(importer, starts)
    return importer.builder.emit_te(update_slice, *arguments)


@dataclass(frozen=True)
class _Addressing:
    """How a gather or a scatter finds a window of its operand for each vector of indices.

    The other tensor, which is a gather's result or a scatter's updates, has `window_axes` that run inside a
    window. Its remaining axes choose the vector.
    """

    window_axes: Sequence[int]
    collapsed: Sequence[int]
    """The axes of the operand along which a window is one element, and which the other tensor lacks."""
    batching: Mapping[int, int]
    """The axes of the operand that go along with an axis of the indices."""
    indexed: Sequence[int]
    """The axis of the operand for each entry of a vector."""
    vector_axis: int
    """The axis of the indices along which each vector lies. If they have no such axis, each is a scalar."""

    @staticmethod
    def of_gather(numbers: Mapping[str, Any]) -> _Addressing:
        return _Addressing(
            window_axes=numbers["offset_dims"],
            collapsed=numbers["collapsed_slice_dims"],
            batching=dict(zip(numbers["operand_batching_dims"], numbers["start_indices_batching_dims"])),
            indexed=numbers["start_index_map"],
            vector_axis=numbers["index_vector_dim"],
        )

    @staticmethod
    def of_scatter(numbers: Mapping[str, Any]) -> _Addressing:
        return _Addressing(
            window_axes=numbers["update_window_dims"],
            collapsed=numbers["inserted_window_dims"],
            batching=dict(zip(numbers["input_batching_dims"], numbers["scatter_indices_batching_dims"])),
            indexed=numbers["scattered_dims_to_operand_dims"],
            vector_axis=numbers["index_vector_dim"],
        )

    def spanned(self, rank: int) -> list[int]:
        """The operand's axes that `window_axes` run along."""
        return [axis for axis in range(rank) if axis not in self.collapsed and axis not in self.batching]

    def vector_at(self, outer: Sequence[Dim], entry: Dim, rank: int) -> tuple[Dim, ...]:
        """Where an `entry` of the vector that `outer` chooses lies in the indices, which have this `rank`."""
        axis = self.vector_axis
        return (*outer[:axis], entry, *outer[axis:]) if axis < rank else tuple(outer)

    def corner(self, indices: te.Tensor, outer: Sequence[Dim], rank: int) -> list[Dim]:
        """Where the window starts, before it is clamped or checked."""
        starts: dict[int, Dim] = {}
        for entry, axis in enumerate(self.indexed):
            starts[axis] = _as_index(indices[self.vector_at(outer, entry, indices.ndim)])
        for axis, axis_of_indices in self.batching.items():
            starts[axis] = self.vector_at(outer, 0, indices.ndim)[axis_of_indices]
        return [starts.get(axis, 0) for axis in range(rank)]

    def moved(self, corner: Sequence[Dim], offsets: Sequence[Dim]) -> tuple[Dim, ...]:
        """The element of the operand that lies at `offsets` in the window from `corner`."""
        steps = dict(zip(self.spanned(len(corner)), offsets))
        return tuple(start + steps.get(axis, 0) for axis, start in enumerate(corner))

    def joined(self, outer: Sequence[Dim], inner: Sequence[Dim]) -> tuple[Dim, ...]:
        """The other tensor's indices or sizes, from those that choose a vector and those within a window."""
        sources = iter(outer), iter(inner)
        return tuple(next(sources[axis in self.window_axes]) for axis in range(len(outer) + len(inner)))

    def outer_sizes(self, indices: Sequence[Dim]) -> list[Dim]:
        return [size for axis, size in enumerate(indices) if axis != self.vector_axis]


@converts("gather", "dynamic_gather")
def _gather(importer: Importer, node: Node, x: Imported, indices: Imported, *given: Imported) -> Any:
    at = _Addressing.of_gather(node.attrs["dimension_numbers"])
    sizes, rank = importer.dims(given[0]) if given else node.attrs["slice_sizes"], len(x.shape)
    shape = at.joined(at.outer_sizes(indices.shape), [sizes[axis] for axis in at.spanned(rank)])
    if isinstance(indices, Sizes) and not at.outer_sizes(indices.shape):  # a slice, as JAX writes `x[:, 0]`
        starts = dict(zip(at.indexed, indices.items.flat))
        return op.reshape(_window(importer, x, [starts.get(k, 0) for k in range(rank)], sizes), shape)
    _require_room(importer, x.shape, [0 if axis in at.batching else size for axis, size in enumerate(sizes)])

    def gather(x: te.Tensor, indices: te.Tensor) -> te.Tensor:
        def element(*i: Dim) -> tir.Expr:
            corner = at.corner(indices, [k for axis, k in enumerate(i) if axis not in at.window_axes], rank)
            for axis in at.indexed:
                corner[axis] = clamped(corner[axis], x.shape[axis], sizes[axis])
            return x[at.moved(corner, [i[axis] for axis in at.window_axes])]

        return te.compute(shape, element, "gather")

    return importer.builder.emit_te(gather, importer.whole(x), importer.whole(indices))


def _scattered(
    at: _Addressing,
    combine: Callable[..., list[tir.Expr]],
    inputs: Sequence[te.Tensor],
    indices: te.Tensor,
    updates: Sequence[te.Tensor],
) -> tuple[te.Tensor, ...]:
    """The results of a scatter. Windows may overlap, so they are written one after another.

    copy the inputs to the outputs
    for each vector of indices, if its window lies inside the outputs:
        for each element of the window:
            outputs = combine(*outputs, *updates)
    """
    shape, window = inputs[0].shape, [updates[0].shape[axis] for axis in at.window_axes]
    spans = dict(zip(at.spanned(len(shape)), window))

    def write(b: tir.Builder, *outputs: te.Tensor) -> None:
        with b.parallel(shape[:-1]) as row, b.grid(shape[-1:]) as last:
            for output, source in zip(outputs, inputs):
                b.store(output, row + last, source[row + last])
        with b.grid(at.outer_sizes(indices.shape)) as outer:
            corner = at.corner(indices, outer, len(shape))
            ends = [size - spans.get(axis, 1) for axis, size in enumerate(shape)]
            fits = sym.all_of(sym.all_of([start >= 0, start <= end]) for start, end in zip(corner, ends))
            with b.when(fits), b.grid(window) as offsets:
                place, given = at.moved(corner, offsets), at.joined(outer, offsets)
                values = combine(*(output[place] for output in outputs), *(each[given] for each in updates))
                for output, value in zip(outputs, [b.let(value) for value in values]):
                    b.store(output, place, value)

    return te.extern([(shape, each.dtype) for each in inputs], write, "scatter")


@converts("scatter")
def _scatter(importer: Importer, node: Node, *operands: Imported) -> Any:
    """The operands are the tensors to write into, the indices, and then the updates for each tensor."""
    at = _Addressing.of_scatter(node.attrs["scatter_dimension_numbers"])
    count, tensors = len(node.results), list(map(importer.whole, operands))
    combine = scalar_function(importer, node.regions[0])
    arguments = at, combine, tensors[:count], tensors[count], tensors[count + 1 :]
    return importer.builder.emit_te(_scattered, *arguments, primfunc_name_hint="scatter")
