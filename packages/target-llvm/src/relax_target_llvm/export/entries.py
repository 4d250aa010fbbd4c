"""The functions that C calls to run a model: from arrays of `relax_tensor` to the VM's values and back."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations

from relax import ir
from relax.errors import UnsupportedError
from relax.op.core import fields_of
from relax.runtime import Executable
from relax_target_llvm.export import state
from relax_target_llvm.export import values as v
from relax_target_llvm.export.routines import Routines
from relax_target_llvm.export.segments import narrow
from relax_target_llvm.export.values import Context, Kind, Status, literal
from relax_target_llvm.export.words import Function, Module, Word

# The words of a `relax_tensor`. Its element type and rank are the low and high halves of one.
_DATA, _TYPE_AND_RANK, _SHAPE, _OWNER, _TENSOR_WORDS = range(5)
_HIGHEST_RANK = 64


@dataclass(frozen=True)
class Port:
    """An input or output in C. `path` leads to it through tuples. A `written` input is updated in place."""

    name: str
    ty: ir.Type
    path: tuple[int, ...]
    written: bool = False


@dataclass(frozen=True)
class Entry:
    """A public routine. `suffix` follows `NAME_run` in C."""

    routine: str
    suffix: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    written: tuple[int, ...]


def _ports(name: str, ty: ir.Type, path: tuple[int, ...]) -> Iterator[Port]:
    if isinstance(ty, ir.TupleType):
        for index, field in enumerate(ty.fields):
            yield from _ports(f"{name}[{index}]", field, (*path, index))
    elif isinstance(ty, ir.FuncType) or (isinstance(ty, ir.PrimType) and ty.dtype.endswith("float16")):
        raise UnsupportedError(f"the model cannot be exported, since C cannot pass '{name}', a {ty}")
    else:
        yield Port(name, ty, path)


def entries_of(exe: Executable) -> list[Entry]:
    public, entries = exe.get_global_symbols(), list[Entry]()
    for name in public:
        routine = exe.routines[name]
        fields, several = fields_of(routine.result), isinstance(routine.result, ir.TupleType)
        labels = routine.attrs.get("output_names") or [f"output{index}" for index in range(len(fields))]
        inputs = [p for i, pair in enumerate(zip(routine.names, routine.params)) for p in _ports(*pair, (i,))]
        inputs = [replace(port, written=port.path[0] in routine.written) for port in inputs]
        outputs = [p for i, pair in enumerate(zip(labels, fields)) for p in _ports(*pair, (i,) * several)]
        suffix = "" if name == "main" or len(public) == 1 else "_" + re.sub(r"\W", "_", name, flags=re.ASCII)
        while any(entry.suffix.lower() == suffix.lower() for entry in entries):
            suffix += "_"
        entries.append(Entry(name, suffix, tuple(inputs), tuple(outputs), routine.written))
    return entries


def _input(context: Context, given: Word, port: Port) -> Word:
    f, call, ty = context.f, context.call, port.ty

    def require(cond: Word, problem: str) -> None:
        context.fail_if(cond.equals(0), Status.BAD_INPUT, literal(f"input '{port.name}' {problem}"))

    dtype, rank, shape, data = (
        given[_TYPE_AND_RANK] & 0xFFFFFFFF,
        given[_TYPE_AND_RANK] >> 32,
        *(given[field] for field in (_SHAPE, _DATA)),
    )
    require(dtype < len(v.DTYPES), "has no valid dtype")
    require((rank >= 0) & (rank <= _HIGHEST_RANK) & (rank.equals(0) | shape.differs(0)), "has no valid shape")
    with f.each(rank) as index:
        require(shape[index] >= 0, "has a negative size")
    size = f.call("product", call, v.itemsize(dtype), rank, shape)
    require(size.equals(0) | data.differs(0), "has no data")
    require((data & (v.itemsize(dtype) - 1)).equals(0), "is not aligned to the size of its elements")
    tensor = f.call("wrap", call, dtype, rank, shape, data)
    if isinstance(ty, ir.ShapeType):
        require(dtype.equals(v.DTYPES.index("int64")) & rank.equals(1), "must be a vector of int64")
        return f.call("tensor_to_shape", call, tensor)
    if not isinstance(ty, ir.PrimType):
        return tensor
    require(dtype.equals(v.DTYPES.index(ty.dtype)) & rank.equals(0), f"must be a single {ty.dtype}")
    if ty.dtype == "float32":
        wide = f.emit(f"fpext float {f.emit(f'load float, {data.pointer()}')} to double")
        return context.record(Kind.REAL, [f.emit(f"bitcast double {wide} to i64")])
    return context.record(
        Kind.REAL if ty.dtype == "float64" else Kind.INTEGER, [f.call("element", tensor, 0)]
    )


def _refuse_overlaps(context: Context, given: dict[Port, Word]) -> None:
    for pair in combinations(given, 2):
        changed, other = sorted(pair, key=lambda port: not port.written)
        if changed.written and all(isinstance(port.ty, ir.TensorType) for port in pair):
            (a, a_size), (b, b_size) = ((given[p][v.DATA], v.byte_size(context.call, given[p])) for p in pair)
            overlap = (a < b + b_size) & (b < a + a_size) & (a_size > 0) & (b_size > 0)
            message = f"input '{changed.name}' is updated in place, but shares memory with '{other.name}'"
            context.fail_if(overlap, Status.BAD_INPUT, literal(message))


def _output(context: Context, value: Word, port: Port) -> Word:
    """`value` as a tensor whose memory is not an input's, a weight's or another output's."""
    f, ty = context.f, port.ty
    if isinstance(ty, ir.ShapeType):
        value = context.tensor("int64", [value[v.COUNT]], value[v.DATA])
    elif isinstance(ty, ir.PrimType):
        whole = f.emit(f"bitcast double {f.emit(f'sitofp i64 {value[v.ENTRIES]} to double')} to i64")
        converts = value[v.KIND].equals(Kind.INTEGER) & ty.dtype.startswith("float")
        number = f.stack(1, converts.choose(whole, value[v.ENTRIES]))
        if ty.dtype == "float32":
            narrow(number)
        value = context.tensor(ty.dtype, [], number)
    message = literal(f"output '{port.name}' is not a tensor")
    context.fail_if(value[v.KIND].differs(Kind.TENSOR), Status.FAILED, message)
    return f.call("claim", context.call, value)


def _claim(f: Function) -> None:
    call, tensor = f.params
    with f.when(tensor.exchange(v.OWNS_DATA, 0)):
        f.give(tensor)
    copy = f.call("new_tensor", call, tensor[v.DTYPE], tensor[v.COUNT], tensor.at(v.ENTRIES))
    f.c("memcpy", copy[v.DATA], tensor[v.DATA], v.byte_size(call, tensor))
    f.give(copy)


def _body(f: Function, routines: Routines, entry: Entry) -> None:
    (call, inputs, outputs), context = f.params, Context(f)
    missing = (inputs.equals(0) & bool(entry.inputs)) | (outputs.equals(0) & bool(entry.outputs))
    context.fail_if(call[v.MODEL].equals(0) | missing, Status.BAD_INPUT, "an argument is NULL")
    given = {
        port.path: _input(context, inputs.at(index * _TENSOR_WORDS), port)
        for index, port in enumerate(entry.inputs)
    }

    _refuse_overlaps(context, {port: given[port.path] for port in entry.inputs})

    def packed(ty: ir.Type, path: tuple[int, ...]) -> Word:
        if not isinstance(ty, ir.TupleType):
            return given[path]
        return context.record(Kind.TUPLE, [packed(field, (*path, i)) for i, field in enumerate(ty.fields)])

    args = packed(ir.TupleType(routines.exe.routines[entry.routine].params), ())
    result = f.call("invoke", call, routines.closure(context, entry.routine), args)
    tensors = []
    for port in entry.outputs:
        value = result
        for index in port.path:
            value = f.call("item", call, value, index)
        tensors.append(_output(context, value, port))
    for index, tensor in enumerate(tensors):  # nothing can fail any more
        v.unlink(tensor)
        output = outputs.at(index * _TENSOR_WORDS)
        output[_DATA], output[_SHAPE], output[_OWNER] = tensor[v.DATA], tensor.at(v.ENTRIES), tensor
        output[_TYPE_AND_RANK] = tensor[v.DTYPE] | tensor[v.COUNT] << 32


def _run(f: Function, body: str, entry: Entry) -> None:
    model, inputs, outputs, error = f.params
    call = f.stack(v.CALL_WORDS)
    f.c("memset", call, 0, 8 * v.JUMP)
    call[v.PREVIOUS] = call[v.NEXT] = call[v.STACK] = call
    call[v.MODEL], call[v.MESSAGE] = model, error.choose(error, f.stack(v.MESSAGE_BYTES // 8))
    with f.when(outputs):
        f.c("memset", outputs, 0, 8 * _TENSOR_WORDS * len(entry.outputs))
    with f.when(f.c("_setjmp", call.at(v.JUMP)).equals(0)):
        f.call(body, call, inputs, outputs)
    with f.repeat(lambda: call[v.NEXT].differs(call)):
        v.unlink(value := call[v.NEXT])
        f.c("free", value)
    state.put_arena_back(call)
    f.give(call[v.STATUS])


def _release(f: Function) -> None:
    tensors, count = f.params
    with f.when(tensors), f.each(count) as index:
        tensor = tensors.at(index * _TENSOR_WORDS)
        f.c("free", tensor[_OWNER])
        f.c("memset", tensor, 0, 8 * _TENSOR_WORDS)


def define(module: Module, name: str, routines: Routines, entries: list[Entry]) -> list[str]:
    """Define the functions, and give the names of the public ones."""
    _claim(module.function("claim", 2))
    _release(module.c_function(f"{name}_release", "void ptr i32"))
    for index, entry in enumerate(entries):
        _body(module.function(f"entry{index}", 3), routines, entry)
        _run(module.c_function(f"{name}_run{entry.suffix}", "i32 ptr ptr ptr ptr"), f"entry{index}", entry)
    return [f"{name}_release", *(f"{name}_run{entry.suffix}" for entry in entries)]
