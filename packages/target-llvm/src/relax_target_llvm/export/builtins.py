"""Native versions of the VM's builtins. Each borrows its arguments, and gives a new reference."""

from __future__ import annotations

from collections.abc import Callable

from relax import dtypes, ir
from relax_target_llvm.export.values import (
    COUNT,
    DATA,
    DTYPE,
    DTYPES,
    ENTRIES,
    KIND,
    Context,
    Kind,
    Status,
)
from relax_target_llvm.export.words import Word


def _length(context: Context, items: Word) -> Word:
    context.fail_if(items[KIND].differs(Kind.TUPLE), Status.BAD_INPUT, "a list is needed")
    return items[COUNT]


def _place(context: Context, items: Word, position: Word, past_end: bool = False) -> Word:
    count = _length(context, items)
    index = context.f.stack(1, count)
    with context.f.when(position[COUNT]):
        index[0] = position[ENTRIES]
    place = (index[0] < 0).choose(index[0] + count, index[0])
    message = "the position %lld is out of range for a list of %lld"
    context.fail_if((place < 0) | (place >= count + past_end), Status.FAILED, message, index[0], count)
    return place


def _item(context: Context, attrs: ir.Attrs, items: Word, position: Word) -> Word:
    return context.f.call("retain", items[_place(context, items, position) + ENTRIES])


def _insert(context: Context, attrs: ir.Attrs, items: Word, item: Word, position: Word) -> Word:
    f, place = context.f, _place(context, items, position, past_end=True)
    longer = f.call("new_value", context.call, Kind.TUPLE, items[COUNT] + 1, 0)
    longer[place + ENTRIES] = f.call("retain", item)
    with f.each(items[COUNT]) as index:
        longer[index + (index >= place) + ENTRIES] = f.call("retain", items[index + ENTRIES])
    return longer


def _erase(context: Context, attrs: ir.Attrs, items: Word, position: Word) -> Word:
    f, place = context.f, _place(context, items, position)
    shorter = f.call("new_value", context.call, Kind.TUPLE, items[COUNT] - 1, 0)
    with f.each(shorter[COUNT]) as index:
        shorter[index + ENTRIES] = f.call("retain", items[index + (index >= place) + ENTRIES])
    return shorter


def _joined_shape(context: Context, attrs: ir.Attrs, items: Word) -> tuple[Word, Word]:
    """The shape of a join of at least one tensor, and its axis."""
    f, first, stack = context.f, items[ENTRIES], bool(attrs.stack)

    def require(
        cond: Word, message: str = f"the tensors cannot be joined along the axis {attrs.axis}"
    ) -> None:
        context.fail_if(cond.equals(0), Status.BAD_INPUT, message)

    rank = first[COUNT] + stack
    axis = rank + attrs.axis if attrs.axis < 0 else f.word(attrs.axis)
    require((axis >= 0) & (axis < rank))
    shape = f.call("new_value", context.call, Kind.SHAPE, rank, 0)
    with f.each(items[COUNT]) as index:
        item = items[index + ENTRIES]
        fits = item[KIND].equals(Kind.TENSOR) & item[DTYPE].equals(DTYPES.index(attrs.dtype))
        require(fits, f"the list must hold only tensors of {attrs.dtype}")
        require(item[COUNT].equals(first[COUNT]))
        shape[axis + ENTRIES] += 1 if stack else item[axis + ENTRIES]
        with f.each(item[COUNT]) as dim, f.when(dim.differs(axis) | stack):
            require(item[dim + ENTRIES].equals(first[dim + ENTRIES]))
            shape[dim + ((dim >= axis) & stack) + ENTRIES] = item[dim + ENTRIES]
    return shape, axis


def _join(context: Context, attrs: ir.Attrs, items: Word, if_empty: Word) -> Word:
    f, call, dtype, width = context.f, context.call, DTYPES.index(attrs.dtype), dtypes.itemsize(attrs.dtype)
    count, result = _length(context, items), f.stack(1)
    with f.when(count.equals(0)):
        context.fail_if(if_empty[COUNT].equals(0), Status.BAD_INPUT, "an empty list has no tensors to join")
        dims = if_empty[COUNT], if_empty[DATA]
        result[0] = f.call("new_tensor", call, dtype, *dims)
        f.c("memset", result[0][DATA], 0, f.call("product", call, width, *dims))
    with f.when(count):
        shape, axis = _joined_shape(context, attrs, items)
        result[0] = f.call("new_tensor", call, dtype, shape[COUNT], shape[DATA])
        end = f.stack(1, result[0][DATA])
        with f.each(f.call("product", call, 1, axis, shape[DATA])) as row, f.each(count) as index:
            item = items[index + ENTRIES]
            size = f.call("product", call, width, item[COUNT] - axis, item.at(axis + ENTRIES))
            f.c("memcpy", end[0], item[DATA] + row * size, size)
            end[0] += size
        f.call("release", shape)
    return result[0]


def _random_key(context: Context, attrs: ir.Attrs) -> Word:
    key = context.tensor("uint64", [])
    context.fail_if(context.f.c("getentropy", key[DATA], 8), Status.FAILED, "the system gives no random bits")
    return key


def _bound(context: Context, attrs: ir.Attrs, *parts: Word) -> Word:
    return context.record(Kind.BOUND, [context.f.call("retain", part) for part in parts])


BUILTINS: dict[str, Callable[..., Word]] = {
    "shape_of": lambda context, _, tensor: context.f.call("shape_of", context.call, tensor),
    "tensor_to_shape": lambda context, _, tensor: context.f.call("tensor_to_shape", context.call, tensor),
    "make_closure": _bound,
    "object.nothing": lambda context, _: context.record(Kind.NOTHING, []),
    "object.is_present": lambda context, _, x: context.record(Kind.SHAPE, [x[KIND].differs(Kind.NOTHING)]),
    "list.length": lambda context, _, items: context.record(Kind.SHAPE, [_length(context, items)]),
    "list.item": _item,
    "list.insert": _insert,
    "list.erase": _erase,
    "list.join": _join,
    "random_key": _random_key,
}
