"""Modules, functions, kernels, expressions and types as whole texts."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from relax import ir, te
from relax.errors import IRError
from relax.script.printing.graph import Document, GraphPrinter
from relax.script.printing.kernel import print_kernel
from relax.script.printing.spelling import Names, quote


def _function(document: Document, func: Any, name: str, identifier: str) -> None:
    options = [] if identifier == name else [f"name={quote(name)}"]
    if isinstance(func, te.PrimFunc):
        print_kernel(document.out, func, identifier, options, GraphPrinter(document).attribute)
    elif isinstance(func, ir.Function):
        GraphPrinter(document).function(func, identifier, options, name)
    else:
        document.out.add(f"{identifier} = R.ExternFunc({', '.join([quote(func.global_symbol), *options])})")


def write(obj: Any, show_meta: bool = False, strict: bool = False) -> Document:
    document, names = Document(show_meta, strict), Names()
    out = document.out
    if isinstance(obj, ir.IRModule):
        mod = ir.normalize_module(obj)
        names.taken -= {"min", "max", "range", "broadcast"}  # a method's name hides nothing
        document.functions = {name: names(name, name) for name in mod}
        out.add("@I.ir_module")
        with out.block("class Module"):
            start = len(out.lines)
            if mod.attrs:
                out.add(f"I.module_attrs({GraphPrinter(document).attribute(mod.attrs)})")
            for name, func in mod.functions.items():
                if len(out.lines) > start:
                    out.add("")
                _function(document, func, name, document.functions[name])
    elif isinstance(obj, ir.Function | te.PrimFunc):
        name = obj.attrs.get("global_symbol", "main")
        nested = isinstance(obj, ir.Function) and not obj.is_normal
        _function(document, ir.rewrite_bindings(obj) if nested else obj, name, names(name, name))  # type: ignore[arg-type]
    elif isinstance(obj, ir.Type):
        out.add(GraphPrinter(document).type(obj, quoted=True))
    elif isinstance(obj, ir.Expr):
        emitter, printer = ir.Emitter(), GraphPrinter(document)
        with emitter.new_scope():
            out.add(printer.scope(emitter.close(obj)))
    else:
        raise IRError(f"only a module, function, kernel, expression or type has a script, not {obj!r}")
    return document


def to_source(obj: Any, *, show_meta: bool = False) -> str:
    """A module, function, kernel, expression or type as Python source, in normal form.

    A large constant appears as its position in `constants_of(obj)`, or with `show_meta` as its bytes.
    """
    return "\n".join(write(obj, show_meta).out.lines) + "\n"


def constants_of(obj: Any) -> list[NDArray[Any]]:
    """The large constants that `to_source(obj)` leaves out, as `from_source` takes them."""
    return [constant.data for constant in write(obj).constants]
