"""The VM's values in native code: counted records on the heap, and the functions that make and read them.

All values of a call are in one ring, which starts at the call's own record. An error jumps straight back to
the entry point, which frees whatever is in the ring. So no other code checks for errors or cleans up.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum

from relax import dtypes
from relax.runtime.memory import ALIGNMENT
from relax_target_llvm.export.words import Function, Like, Module, Word

DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64"),
)
"""An element type's number in C is its position here."""
MESSAGE_BYTES = 512
STACK_BYTES = 1 << 20
"""What nested calls may use. Tail calls, which loops are made of, use none."""

# The words of a value. After them come COUNT entries: a tensor's dimensions, a shape's or a number's
# contents, or the values that a kind from TUPLE on holds.
PREVIOUS, NEXT, REFERENCES, KIND, COUNT, DTYPE, DATA, VIEWED, OWNS_DATA, ENTRIES = range(10)
# The words of a call, which starts like a value. JUMP is a `jmp_buf`.
MODEL, MESSAGE, STATUS, ARENA, TAIL_CALLEE, TAIL_ARGS, STACK, OVERFLOW, JUMP = range(2, 11)
CALL_WORDS = JUMP + 128


class Kind(IntEnum):
    TENSOR, SHAPE, INTEGER, REAL, TEXT, NOTHING, TUPLE = range(7)
    CLOSURE = 7
    """DATA is the routine. The entries are a shape with its symbols, and then what it captured."""
    BOUND = 8
    """The result of `make_closure`: a callee, and a tuple of last arguments."""


class Status(IntEnum):
    OK, BAD_INPUT, FAILED, NO_MEMORY, BAD_WEIGHTS = range(5)


def literal(text: object) -> str:
    """`text` as part of a format for printf."""
    return str(text).replace("%", "%%")


class Context:
    """A function that has a call's record at hand, as its first parameter unless `call` is given."""

    def __init__(self, f: Function, call: Word | None = None) -> None:
        self.f, self.call = f, f.params[0] if call is None else call

    def fail_if(self, cond: Word, status: Status, message: str, *args: Like) -> None:
        with self.f.when(cond):
            self.f.c("snprintf", self.call[MESSAGE], MESSAGE_BYTES, message, *args)
            self.call[STATUS] = status
            self.f.c("_longjmp", self.call.at(JUMP), 1)

    def allocate(self, size: Word) -> Word:
        block = self.f.stack(1)
        failed = self.f.c("posix_memalign", block, ALIGNMENT, size)
        self.fail_if(failed, Status.NO_MEMORY, "%llu bytes cannot be allocated", size)
        return block[0]

    def record(self, kind: Kind, entries: Sequence[Like]) -> Word:
        """A new value, which takes over the references among `entries`."""
        value = self.f.call("new_value", self.call, kind, len(entries), 0)
        for index, entry in enumerate(entries):
            value[ENTRIES + index] = entry
        return value

    def tensor(self, dtype: str, dims: Sequence[Like], data: Word | None = None) -> Word:
        """A tensor with memory of its own, or with `data` that outlives the call."""
        shape = self.f.stack(len(dims), *dims)
        if data is None:
            return self.f.call("new_tensor", self.call, DTYPES.index(dtype), len(dims), shape)
        return self.f.call("wrap", self.call, DTYPES.index(dtype), len(dims), shape, data)

    def checked(self, operation: str, a: Like, b: Like) -> Word:
        """The sum or product. An overflow is noted in the call, for `check_overflow`."""
        f, name = self.f, f"llvm.s{operation}.with.overflow.i64"
        f.module.declarations[f"declare {{ i64, i1 }} @{name}(i64, i64)"] = None
        pair = f.emit(f"call {{ i64, i1 }} @{name}(i64 {f.word(a)}, i64 {f.word(b)})")
        self.call[OVERFLOW] |= f.emit(f"zext i1 {f.emit(f'extractvalue {{ i64, i1 }} {pair}, 1')} to i64")
        return f.emit(f"extractvalue {{ i64, i1 }} {pair}, 0")

    def check_overflow(self) -> None:
        self.fail_if(self.call[OVERFLOW], Status.BAD_INPUT, "a size does not fit in 64 bits")


def aligned(size: Word) -> Word:
    return (size + (ALIGNMENT - 1)) & -ALIGNMENT


def itemsize(dtype: Word) -> Word:
    return dtype.f.table(list(map(dtypes.itemsize, DTYPES)))[dtype]


def dtype_name(dtype: Word) -> Word:
    return dtype.f.table(list(map(dtype.f.module.string, DTYPES)))[dtype]


def is_float(dtype: Word) -> Word:
    return dtype.f.table([int(dtypes.is_float(name)) for name in DTYPES])[dtype]


def elements(call: Word, tensor: Word) -> Word:
    return call.f.call("product", call, 1, tensor[COUNT], tensor.at(ENTRIES))


def byte_size(call: Word, tensor: Word) -> Word:
    return elements(call, tensor) * itemsize(tensor[DTYPE])


def unlink(value: Word) -> None:
    value[PREVIOUS][NEXT], value[NEXT][PREVIOUS] = value[NEXT], value[PREVIOUS]


def _new_value(f: Function) -> None:
    call, kind, count, size = f.params
    head = aligned((count + ENTRIES) * 8)
    value = Context(f).allocate(head + size)
    f.c("memset", value, 0, head)
    value[REFERENCES], value[KIND], value[COUNT], value[DTYPE] = 1, kind, count, DTYPES.index("int64")
    value[DATA] = kind.equals(Kind.TENSOR).choose(value + head, value.at(ENTRIES))
    value[PREVIOUS], value[NEXT] = call, call[NEXT]
    call[NEXT][PREVIOUS] = value
    call[NEXT] = value
    f.give(value)


def _retain(f: Function) -> None:
    (value,) = f.params
    value[REFERENCES] += 1
    f.give(value)


def _release(f: Function) -> None:
    (value,) = f.params
    with f.when(value):
        value[REFERENCES] -= 1
        with f.when(value[REFERENCES].equals(0)):
            with f.when(value[KIND] >= Kind.TUPLE), f.each(value[COUNT]) as index:
                f.call("release", value[index + ENTRIES])
            f.call("release", value[VIEWED])
            unlink(value)
            f.c("free", value)


def _product(f: Function) -> None:
    (_, first, count, dims), context = f.params, Context(f)
    total = f.stack(1, first)
    with f.each(count) as index:
        context.fail_if(dims[index] < 0, Status.BAD_INPUT, "a tensor has the negative size %lld", dims[index])
        total[0] = dims[index].choose(total[0], 0)
    with f.each(count) as index:
        total[0] = context.checked("mul", total[0], dims[index])
    context.check_overflow()
    f.give(total[0])


def _shaped(call: Word, dtype: Word, ndim: Word, dims: Word, size: Like) -> Word:
    tensor = call.f.call("new_value", call, Kind.TENSOR, ndim, size)
    tensor[DTYPE] = dtype
    call.f.c("memcpy", tensor.at(ENTRIES), dims, ndim * 8)
    return tensor


def _new_tensor(f: Function) -> None:
    call, dtype, ndim, dims = f.params
    tensor = _shaped(call, dtype, ndim, dims, f.call("product", call, itemsize(dtype), ndim, dims))
    tensor[OWNS_DATA] = 1
    f.give(tensor)


def _wrap(f: Function) -> None:
    call, dtype, ndim, dims, data = f.params
    tensor = _shaped(call, dtype, ndim, dims, 0)
    tensor[DATA] = data
    f.give(tensor)


def _view(f: Function) -> None:
    """Takes over the reference to its source."""
    call, source, ndim, dims = f.params
    view = f.call("wrap", call, source[DTYPE], ndim, dims, source[DATA])
    have, need = elements(call, source), elements(call, view)
    message = "a tensor of %lld elements cannot be reshaped to %lld"
    Context(f).fail_if(have.differs(need), Status.BAD_INPUT, message, have, need)
    view[VIEWED] = f.call("retain", source[VIEWED].choose(source[VIEWED], source))
    f.call("release", source)
    f.give(view)


def _element(f: Function) -> None:
    """An element's bits, with its sign extended if it is of a signed integer type."""
    tensor, index = f.params
    size, bits = itemsize(tensor[DTYPE]), f.stack(1, 0)
    f.c("memcpy", bits, tensor[DATA] + index * size, size)
    unused = f.word(64) - size * 8
    signed = f.table([int(dtypes.is_signed(name)) for name in DTYPES])[tensor[DTYPE]]
    f.give(signed.choose((bits[0] << unused) >> unused, bits[0]))


def _truth(f: Function) -> None:
    call, value = f.params
    kind = value[KIND]
    with f.when(kind.equals(Kind.TENSOR)):
        count = elements(call, value)
        message = "a condition must be a single value, but has %lld"
        Context(f).fail_if(count.differs(1), Status.BAD_INPUT, message, count)
        past_sign = is_float(value[DTYPE]).choose(f.word(65) - itemsize(value[DTYPE]) * 8, 0)
        f.give(f.call("element", value, 0) << past_sign)
    with f.when(kind.equals(Kind.INTEGER) | kind.equals(Kind.REAL)):
        f.give(value[ENTRIES] << kind.equals(Kind.REAL))
    f.give(value[COUNT])


def _shape_of(f: Function) -> None:
    call, tensor = f.params
    shape = f.call("new_value", call, Kind.SHAPE, tensor[COUNT], 0)
    f.c("memcpy", shape[DATA], tensor.at(ENTRIES), tensor[COUNT] * 8)
    f.give(shape)


def _tensor_to_shape(f: Function) -> None:
    call, tensor = f.params
    shape = f.call("new_value", call, Kind.SHAPE, elements(call, tensor), 0)
    with f.each(shape[COUNT]) as index:
        shape[index + ENTRIES] = f.call("element", tensor, index)
    f.give(shape)


def _item(f: Function) -> None:
    (_, whole, wanted), context = f.params, Context(f)
    index = (wanted < 0).choose(wanted + whole[COUNT], wanted)
    is_shape = whole[KIND].equals(Kind.SHAPE)
    fits = (is_shape | whole[KIND].equals(Kind.TUPLE)) & (index >= 0) & (index < whole[COUNT])
    context.fail_if(fits.equals(0), Status.FAILED, "a value has no entry %lld", wanted)
    with f.when(is_shape):
        f.give(context.record(Kind.INTEGER, [whole[index + ENTRIES]]))
    f.give(f.call("retain", whole[index + ENTRIES]))


def _joined(f: Function) -> None:
    call, *parts = f.params
    joined = f.call("new_value", call, Kind.TUPLE, parts[0][COUNT] + parts[1][COUNT], 0)
    for part, start in zip(parts, (f.word(ENTRIES), parts[0][COUNT] + ENTRIES)):
        with f.each(part[COUNT]) as index:
            joined[index + start] = f.call("retain", part[index + ENTRIES])
    f.give(joined)


def _invoke(f: Function) -> None:
    """Takes over both references. A routine that returns 0 has left a tail call in the call's record."""
    call, context = f.params[0], Context(f)
    state = f.stack(2, *f.params[1:])
    context.fail_if(call[STACK] - state > STACK_BYTES, Status.FAILED, "calls nest too deep")
    with f.repeat(lambda: f.word(1)):
        callee, args = state[0], state[1]
        result = f.stack(1, 0)
        with f.when(callee[KIND].differs(Kind.BOUND)):
            context.fail_if(callee[KIND].differs(Kind.CLOSURE), Status.FAILED, "a value cannot be called")
            result[0] = f.call(callee[DATA], call, callee, args)
            state[0], state[1] = call[TAIL_CALLEE], call[TAIL_ARGS]
        with f.when(callee[KIND].equals(Kind.BOUND)):
            state[0] = f.call("retain", callee[ENTRIES])
            state[1] = f.call("joined", call, args, callee[ENTRIES + 1])
        f.call("release", callee)
        f.call("release", args)
        with f.when(result[0]):
            f.give(result[0])


def define(module: Module) -> None:
    functions = {
        **dict.fromkeys([_retain, _release], 1),
        **dict.fromkeys([_element, _truth, _shape_of, _tensor_to_shape], 2),
        **dict.fromkeys([_item, _joined, _invoke], 3),
        **dict.fromkeys([_new_value, _product, _new_tensor, _view], 4),
        _wrap: 5,
    }
    for write, count in functions.items():
        write(module.function(write.__name__.removeprefix("_"), count))
