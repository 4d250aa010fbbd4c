"""`from_stablehlo`: from each form that a program comes in to a module."""

from __future__ import annotations

import os
import re
import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from relax import dtypes, ir, sym, transform
from relax.errors import InputError, ModelError, UnsupportedError
from relax.sym.named import named
from relax_frontend_jax import converters  # noqa: F401 (it fills CONVERTERS)
from relax_frontend_jax.complex_numbers import PART_DTYPES, can_split, is_complex, split_complex_numbers
from relax_frontend_jax.idioms import recognize_idioms
from relax_frontend_jax.importer import CONVERTERS, Imported, Importer
from relax_frontend_jax.parsing import Program, parse
from relax_frontend_jax.plugin import is_serialized_export, is_text
from relax_frontend_jax.program import Block, Value
from relax_frontend_jax.scores import untransposed_scores
from relax_frontend_jax.sizes import Sizes
from relax_frontend_jax.tensors import Tensor

_MOST_LISTED = 8
"""The most operations and types that one refusal lists."""
_InputInfo = Sequence[tuple[Sequence[int | str | sym.SymInt], str]]


def _read(source: Any) -> tuple[Any, str]:
    """An export, or else text or bytecode, and what to call it in a message."""
    name = "the model"
    if isinstance(source, os.PathLike) or (isinstance(source, str) and not is_text(source)):
        name = os.fsdecode(source)
        try:
            source = Path(name).read_bytes()
        except OSError as error:
            raise ModelError(f"{name} cannot be read: {error.strerror}") from None
    if isinstance(source, bytes | bytearray | memoryview):
        if not is_serialized_export(bytes(source[:8])):
            return bytes(source), name
        try:
            return jax.export.deserialize(bytearray(source)), name
        except (struct.error, AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise ModelError(f"{name} is damaged, or is no export that this JAX can read: {error}") from None
    if isinstance(source, jax.stages.Lowered):
        return source.as_text(debug_info=True), name
    if hasattr(source, "operation"):  # an MLIR module, which belongs to a context of its own
        return source.operation.get_asm(enable_debug_info=True), name
    if not isinstance(source, str | jax.export.Exported):
        raise InputError(
            f"from_stablehlo takes an export, a lowering or StableHLO, not {type(source).__name__}"
        )
    return source, name


def _lacking(main: Block) -> Iterator[tuple[str, str]]:
    """Each use of an operation or a type that cannot be imported, and where it is."""
    for where, values in ("an input", main.arguments), ("an output", main.results):
        for value in values:
            if value.dtype in PART_DTYPES:
                yield "a complex tensor; pass its real and imaginary parts instead", where
            elif value.dtype not in dtypes.ALL:
                yield f"the type {value.dtype}", where
    for node in main.walk():
        if not (can_split(node) if is_complex(node) else node.name in CONVERTERS):
            what = (
                f"the custom call {node.name[1:]!r}"
                if node.name[0] == "@"
                else f"the operation {node.name!r}"
            )
            yield f"{what} on complex numbers" if node.name in CONVERTERS else what, node.line
        for value in (*node.operands, *node.results):
            if value.dtype not in dtypes.ALL and value.dtype not in PART_DTYPES:
                yield f"the type {value.dtype}", node.line


def _refuse_what_we_lack(main: Block, name: str) -> None:
    first_uses: dict[str, str] = {}
    for what, where in _lacking(main):
        first_uses.setdefault(what, where)
    if first_uses:
        listed = [f"{what} (at {where})" for what, where in first_uses.items()][:_MOST_LISTED]
        raise UnsupportedError(f"{name} uses what cannot be imported: {', '.join(listed)}")


def _names(names: Sequence[str | None], fallback: str) -> list[str]:
    """Distinct names from JAX's paths: `params['w'][0]` becomes `params.w.0`.

    A path that is missing or repeated becomes `fallback` and its position.
    """
    plain = [re.sub(r"""\[['"]?(.*?)['"]?\]""", r".\1", name or "").lstrip(".") for name in names]
    counts = Counter(plain)
    numbered = [f"{fallback}{position}" for position in range(len(names))]
    if not set(numbered).isdisjoint(plain):
        return numbered
    return [name if name and counts[name] == 1 else other for name, other in zip(plain, numbered)]


def _exported_types(exported: Any) -> list[ir.TensorType]:
    """The types of an export's inputs. A random key is passed as the integers that it holds.

    A size such as `2*n` becomes one symbol of that name, since the program solves for `n` and checks it.
    """
    types = []
    for aval in exported.in_avals:
        if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
            aval = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(aval.shape, aval.dtype))
        dims = [size if isinstance(size, int) else named(str(size)) for size in aval.shape]
        types.append(ir.TensorType(dims, aval.dtype))
    return types


def _open_type(value: Value, name: str) -> ir.TensorType:
    """The type of an argument of plain StableHLO, whose open sizes have no names. Each gets a symbol."""
    dims = [sym.Var(f"{name}_{axis}") if size is None else size for axis, size in enumerate(value.dims)]
    return ir.TensorType(dims, value.dtype)


def _parameters(
    program: Program, exported: Any, info: _InputInfo | None
) -> tuple[list[ir.Var], list[Imported]]:
    """The parameters of the function, and what stands for each argument of the program."""
    arguments = list(zip(program.main.arguments, program.inputs))
    leading: list[Imported] = []
    if exported is not None and len(exported.platforms) > 1:  # its first argument says which one runs it
        platform = exported.platforms.index("cpu") if "cpu" in exported.platforms else 0
        leading.append(Sizes.of(platform, arguments.pop(0)[0].dtype))
    if exported is None:
        used: Sequence[int] = range(len(arguments))
        types = [_open_type(value, f"arg{position}") for position, (value, _) in enumerate(arguments)]
    else:  # JAX drops the arguments that the program does not use, but a caller still passes them
        used, types = exported.module_kept_var_idx, _exported_types(exported)
    if info is not None:
        if len(info) != len(types):
            raise InputError(f"input_info has {len(info)} entries, but the model has {len(types)} inputs")
        types = [ir.TensorType(shape, dtype) for shape, dtype in info]
    names = {position: attrs.get("name") for position, (_, attrs) in zip(used, arguments)}
    params = list(map(ir.Var, _names(list(map(names.get, range(len(types)))), "arg"), types))
    for position, (value, _) in zip(used, arguments):
        param = params[position]
        fits = len(param.shape) == len(value.dims) and param.dtype == value.dtype
        if not fits or not all(n is None or sym.same(n, size) for n, size in zip(value.dims, param.shape)):
            raise InputError(f"input '{param.name_hint}' is {value.dtype} of {value.dims}, not {param.ty}")
    return params, [*leading, *(Tensor(params[position], params[position].shape) for position in used)]


def from_stablehlo(stablehlo_module: Any, input_info: _InputInfo | None = None) -> ir.IRModule:
    """Import a `jax.export.Exported`, its serialised bytes, a `jax.jit(f).lower(...)`, or StableHLO itself.

    StableHLO is text, bytecode, an MLIR module or a file. `input_info` gives each input's shape and dtype,
    where a size that the program leaves open may be a number or a name.
    """
    source, name = _read(stablehlo_module)
    exported = source if isinstance(source, jax.export.Exported) else None
    program = parse(exported.mlir_module_serialized if exported else source, name, CONVERTERS)
    recognize_idioms(program.main)
    _refuse_what_we_lack(program.main, name)
    split_complex_numbers(program.main)
    params, arguments = _parameters(program, exported, input_info)
    # An output is named by its path, unless that starts with a position in a tuple.
    paths = [re.sub(r"^result", "", attrs.get("jax.result_info", "")) for attrs in program.outputs]
    names = _names([path if re.match(r"\.|\[['\"]", path) else None for path in paths], "output")
    importer = Importer()
    with importer.builder.function("main", params, {"num_input": len(params), "output_names": names}):
        results = list(map(importer.whole, importer.run(program.main, arguments)))
        importer.builder.emit_func_output(results[0] if len(results) == 1 else ir.Tuple(results))
    mod = importer.builder.get()
    mod = mod.with_functions({**mod.functions, "main": untransposed_scores(mod["main"], mod)})
    return transform.ConvertToDataflow(min_size=1)(mod)
