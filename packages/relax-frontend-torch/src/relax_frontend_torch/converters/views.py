"""Operators that rearrange elements."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from relax import op, sym
from relax.errors import UnsupportedError
from relax.ir import Expr
from relax.op.authoring import replace_at, slice_extent
from relax.sym import Dim
from relax_frontend_torch.node import Node, Operand, at_least_1d, broadcast_to, cast, reshaped
from relax_frontend_torch.registry import converts


def permuted(x: Expr, order: Sequence[int]) -> Expr:
    """`x` with its axes in `order`, with no call if that changes nothing."""
    order = [axis % len(x.shape) for axis in order]
    return x if order == sorted(order) else op.permute_dims(x, order)


def to_front(x: Expr, axes: Sequence[int]) -> tuple[Expr, list[int]]:
    """`x` with `axes` first, and the order that undoes this."""
    order = [*axes, *(axis for axis in range(len(x.shape)) if axis not in axes)]
    return permuted(x, order), [order.index(axis) for axis in range(len(order))]


def sliced(x: Expr, axis: int, start: Dim, stop: Dim, step: int = 1) -> Expr:
    """A slice that is checked to lie within `x`."""
    if (start, stop, step) == (0, x.shape[axis], 1):
        return x
    part: Expr = op.strided_slice(x, [axis], [start], [stop], [step], assume_inbound=True)
    return part


def positions(shape: Sequence[Dim], strides: Sequence[Dim], offset: Dim = 0) -> Expr:
    """For each index of `shape`, its dot product with `strides`, plus `offset`."""
    total = cast(offset, "int64")
    for axis, (size, stride) in enumerate(zip(shape, strides)):
        total = total + reshaped(op.arange(size), replace_at([1] * len(shape), axis, size)) * stride
    return total


def from_front(index: Dim, size: Dim) -> Dim:
    """An index that may count from the end, counted from the front. Its sign need not be known."""
    return index + size * sym.minimum(sym.maximum(-index, 0), 1)


@converts("view reshape _unsafe_view view_copy")
def reshape(node: Node, x: Expr, shape: Sequence[Dim]) -> Expr:
    return reshaped(x, node.shape(shape))


@converts("flatten.using_ints")
def flatten(node: Node, x: Expr, first: int, last: int) -> Expr:
    shape = at_least_1d(x).shape
    first, stop = first % len(shape), last % len(shape) + 1
    return reshaped(x, (*shape[:first], sym.product(shape[first:stop]), *shape[stop:]))


@converts("unflatten.int")
def unflatten(node: Node, x: Expr, axis: int, sizes: Sequence[Dim]) -> Expr:
    return reshape(node, x, replace_at(x.shape, axis % len(x.shape), *sizes))


@converts("squeeze squeeze.dim squeeze.dims")
def squeeze(node: Node, x: Expr, axes: int | Sequence[int] | None = None) -> Any:
    listed = range(len(x.shape)) if axes is None else [axes] if isinstance(axes, int) else axes
    gone = [axis for axis in listed if x.shape and sym.same(x.shape[axis], 1)]
    for size in (x.shape[axis] for axis in listed if x.shape and axis not in gone):
        node.require(size != 1, f"the size {size} is 1, so squeeze would give another rank than was exported")
    return op.squeeze(x, gone) if gone else x


@converts("transpose.int")
def transpose(node: Node, x: Expr, a: int, b: int) -> Expr:
    order = list(range(len(at_least_1d(x).shape)))
    order[a], order[b] = order[b], order[a]
    return permuted(at_least_1d(x), order)


@converts("expand")
def expand(node: Node, x: Expr, shape: Sequence[Dim], implicit: bool = False) -> Expr:
    sizes = (1,) * (len(shape) - len(x.shape)) + x.shape
    return broadcast_to(x, [old if sym.same(new, -1) else new for old, new in zip(sizes, shape)])


@converts("broadcast_in_dim", "prims")
def broadcast_in_dim(node: Node, x: Expr, shape: Sequence[Dim], axes: Sequence[int]) -> Expr:
    sizes = dict(zip(axes, x.shape))
    return broadcast_to(reshaped(x, [sizes.get(axis, 1) for axis in range(len(shape))]), shape)


converts("expand_as")(lambda node, x, other: broadcast_to(x, other.shape))
converts("unsqueeze")(lambda node, x, axis: op.expand_dims(x, axis))
converts("permute")(lambda node, x, order: permuted(x, order))
converts("t")(lambda node, x: permuted(x, range(len(x.shape))[::-1]))
converts("flip")(lambda node, x, axes: op.flip(at_least_1d(x), axes))
converts("repeat")(lambda node, x, counts: op.tile(x, counts))
converts("stack")(lambda node, parts, axis: op.stack([cast(part, node.dtype) for part in parts], axis))


@converts("repeat_interleave.self_int")
def repeat_each(node: Node, x: Expr, count: Dim, axis: int | None, _: Any) -> Any:
    return op.repeat(at_least_1d(x), count, axis)


@converts("cat")
def concatenate(node: Node, parts: Sequence[Expr], axis: int) -> Any:
    # An empty vector may be joined to a tensor of any rank.
    kept = [cast(part, node.dtype) for part in parts if part.shape != (0,)] or parts[:1]
    return op.concat(kept, axis) if len(kept) > 1 else kept[0]


@converts("slice.Tensor")
def slice_along(node: Node, x: Expr, axis: int, start: Dim | None, end: Dim | None, step: Dim) -> Any:
    size, length = x.shape[axis], node.dims[axis]
    if not isinstance(step, int):  # strided_slice needs a fixed step
        node.require(step > 0, "the step of a slice must be positive")
        first, span = slice_extent(size, start, end, 1)
        return op.take(x, positions([sym.ceildiv(span, sym.maximum(step, 1))], [step], first), axis)
    first, exact = slice_extent(size, start, end, step)
    if length is None or sym.same(length, 0):
        return op.strided_slice(x, [axis], [start], [end], [step])
    # The length that PyTorch proved is free of the clamping that ours has, and so is the start then.
    node.require(sym.equal(exact, length), f"the program was exported for slices of {length} out of {size}")
    if isinstance(start, int) and not isinstance(size, int) and not sym.same(length, exact):
        first = from_front(start, size) if start >= 0 or isinstance(length, int) else first
    stop = first + length if step == 1 else sym.minimum(first + length * step, size)
    return sliced(x, axis, first, stop, step)


@converts("select.int")
def select(node: Node, x: Expr, axis: int, index: Dim) -> Any:
    start = from_front(index, x.shape[axis])
    return op.squeeze(sliced(x, axis, start, start + 1), axis)


@converts("unbind.int")
def unbind(node: Node, x: Expr, axis: int) -> list[Expr]:
    count = len(node.recorded)
    node.require(sym.equal(x.shape[axis], count), f"the program was exported for {count} slices")
    return [select(node, x, axis, index) for index in range(count)]


@converts("split_with_sizes")
def split_with_sizes(node: Node, x: Expr, sizes: Sequence[Dim], axis: int) -> list[Expr]:
    ends = list(accumulate(sizes))
    node.require(sym.equal(ends[-1], x.shape[axis]), f"the parts {sizes} do not add up to {x.shape[axis]}")
    return [sliced(x, axis, end - size, end) for size, end in zip(sizes, ends)]


@converts("split.Tensor")
def split(node: Node, x: Expr, size: Dim, axis: int) -> list[Expr]:
    whole = len(node.recorded) - 1
    last = x.shape[axis] - whole * size
    fits = sym.all_of([last <= size, not whole or last > 0])
    node.require(fits, f"the program was exported for {whole + 1} parts of {size} out of {x.shape[axis]}")
    return split_with_sizes(node, x, [*[size] * whole, last], axis)


@converts("chunk")
def chunk(node: Node, x: Expr, count: int, axis: int) -> list[Expr]:
    if sym.same(x.shape[axis], 0):
        return [x] * count
    return split(node, x, sym.ceildiv(x.shape[axis], count), axis)


@converts("diagonal")
def diagonal(node: Node, x: Expr, offset: int, first: int, second: int) -> Expr:
    x, _ = to_front(x, [first % len(x.shape), second % len(x.shape)])
    row, column = max(-offset, 0), max(offset, 0)
    steps = op.arange(sym.maximum(sym.minimum(x.shape[0] - row, x.shape[1] - column), 0))
    return permuted(op.index_tensor(x, [steps + row, steps + column]), [*range(1, len(x.shape) - 1), 0])


@converts("unfold")
def unfold(node: Node, x: Expr, axis: int, size: int, step: int) -> Expr:
    x = at_least_1d(x)
    axis %= len(x.shape)
    node.require(x.shape[axis] >= size, f"unfold's window of {size} is longer than its dimension")
    windows = op.take(x, positions([(x.shape[axis] - size) // step + 1, size], [step, 1]), axis)
    return permuted(windows, [*(a for a in range(len(x.shape) + 1) if a != axis + 1), axis + 1])


@converts("as_strided")
def as_strided(node: Node, x: Expr, shape: Sequence[Dim], strides: Sequence[Dim], offset: Dim | None) -> Any:
    """A view of the memory behind `x`, of which we know only the part that `x` itself covers.

    That part is `x` with its axes in the order of their traced strides, flattened.
    """
    recorded, sizes = node.source.all_input_nodes[0].meta["val"], node.translator.sizes
    steps, start = [sizes.get(stride) for stride in recorded.stride()], sizes.get(recorded.storage_offset())
    # From the fastest axis outwards, the next is the one whose stride is the product of the sizes so far.
    order: list[int] = []
    left = [axis for axis, size in enumerate(x.shape) if not sym.same(size, 1)]
    while left and start is not None:
        inner = sym.product(x.shape[axis] for axis in order)
        found = [axis for axis in left if steps[axis] is not None and steps[axis] == inner]
        if not found:
            break
        order.insert(0, found[0])
        left.remove(found[0])
    if left or start is None:
        raise UnsupportedError("its input has gaps or overlaps in memory; call contiguous() on it first")
    first = 0 if offset is None else offset - start
    node.require(first >= 0, "as_strided reads memory before its input")
    return op.take(op.flatten(to_front(x, order)[0]), positions(shape, strides, first), 0)


@converts("constant_pad_nd")
def pad_constant(node: Node, x: Expr, widths: Sequence[Dim], value: Operand | None) -> Any:
    return pad(node, x, widths, "constant", value)


@converts("pad")
def pad(node: Node, x: Expr, widths: Sequence[Dim], mode: str, value: Operand | None = None) -> Any:
    """`widths` has what goes before and after each dimension, starting with the last."""
    pairs = [*zip(widths[::2], widths[1::2]), *[(0, 0)] * (len(x.shape) - len(widths) // 2)][::-1]
    for size, (before, after) in zip(x.shape, pairs):
        if mode == "constant":
            cut = sym.minimum(before, 0) + sym.minimum(after, 0)
            node.require(size + cut >= 0, "a negative padding removes more than there is")
        elif mode != "replicate" and (before, after) != (0, 0):
            most = size - 1 if mode == "reflect" else size
            node.require(sym.maximum(before, after) <= most, f"a {mode} padding is too wide for its input")
    if mode in ("constant", "circular"):
        return op.nn.pad(x, pairs, mode, None if value is None else cast(value, x.dtype))
    # PyTorch pads first and then cuts, so a reflection may show entries that a negative width removes.
    x = op.nn.pad(x, [(sym.maximum(a, 0), sym.maximum(b, 0)) for a, b in pairs], mode)
    for axis, (before, after) in enumerate(pairs):
        x = sliced(x, axis, sym.maximum(-before, 0), x.shape[axis] + sym.minimum(after, 0))
    return x


for _rank in (1, 2, 3):
    converts(f"reflection_pad{_rank}d")(lambda node, x, widths: pad(node, x, widths, "reflect"))
    converts(f"replication_pad{_rank}d")(lambda node, x, widths: pad(node, x, widths, "replicate"))
