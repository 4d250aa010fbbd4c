"""What the VM runs: instructions over registers, with runs of kernels as single instructions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from relax import ir, sym, te
from relax.sym import Dim

# Operands


@dataclass(frozen=True)
class Reg:
    index: int


@dataclass(frozen=True)
class Weight:
    """One of the executable's constants."""

    index: int


@dataclass(frozen=True)
class Pack:
    """A tuple."""

    fields: tuple[Operand, ...]


@dataclass(frozen=True)
class View:
    """A tensor's memory under another shape."""

    source: Operand
    shape: tuple[Dim, ...]


@dataclass(frozen=True)
class Dims:
    """A shape."""

    values: tuple[Dim, ...]


@dataclass(frozen=True)
class Literal:
    """A number, a string, or the value of a symbolic integer."""

    value: Any


@dataclass(frozen=True)
class FunctionRef:
    """A function of the executable, or with `extern` a registered Python function."""

    name: str
    extern: bool = False


Operand: TypeAlias = Reg | Weight | Pack | View | Dims | Literal | FunctionRef

# Runs of kernels


@dataclass(frozen=True)
class Place:
    """A kernel's buffer: the `index`th "input", "output" or "slot" of its segment, or a "constant"."""

    kind: str
    index: int
    shape: tuple[Dim, ...]
    dtype: str


@dataclass(frozen=True)
class Step:
    """One kernel call. `buffers` are its inputs, then its `outputs` many outputs, then its workspace."""

    name: str
    kernel: int
    buffers: tuple[Place, ...]
    inputs: int
    outputs: int
    scalars: tuple[Dim, ...]
    origin: tuple[str, ...] = ()
    flops: Dim | None = None
    traffic: Dim | None = None
    """For profiles: the operations that it needs and the bytes that it reads and writes, where known."""

    @property
    def label(self) -> str:
        return kernel_label(self.name, self.origin)


def kernel_label(name: str, origin: tuple[str, ...]) -> str:
    """How a message names a kernel call."""
    nodes = ", ".join(f"'{node}'" for node in origin[:3]) + (", ..." if len(origin) > 3 else "")
    return f"{name} (node {nodes})" if nodes else name


@dataclass(frozen=True, eq=False)
class Segment:
    """Kernels that run back to back, with the checks that they need and the memory between them.

    `slots` are the sizes in bytes of the parts of the arena. All sizes are in `symbols` and `tir.THREADS`.
    """

    symbols: tuple[sym.Var, ...]
    guards: tuple[te.Guard, ...]
    inputs: tuple[ir.TensorType, ...]
    outputs: tuple[ir.TensorType, ...]
    slots: tuple[Dim, ...]
    steps: tuple[Step, ...]


# Instructions


@dataclass(frozen=True)
class Run:
    targets: tuple[int, ...]
    segment: Segment
    args: tuple[Operand, ...]


@dataclass(frozen=True)
class Move:
    target: int
    source: Operand


@dataclass(frozen=True)
class Item:
    target: int
    source: Operand
    index: int


@dataclass(frozen=True)
class Match:
    """Check that each value has its type, which gives values to the symbols in `binds`."""

    sources: tuple[Operand, ...]
    types: tuple[ir.Type, ...]
    labels: tuple[str, ...]
    binds: tuple[sym.Var, ...]


@dataclass(frozen=True)
class Invoke:
    """Call a function or a closure. A `tail` call's result is this function's, so it takes over the frame."""

    target: int
    callee: Operand
    args: tuple[Operand, ...]
    tail: bool = False


@dataclass(frozen=True)
class Builtin:
    """Call an entry of `relax.runtime.builtins`. `ty` is the type of its result."""

    target: int
    name: str
    args: tuple[Operand, ...]
    attrs: ir.Attrs
    ty: ir.Type


@dataclass(frozen=True)
class Close:
    """Make a closure of `function`, over `captured` values and symbols. It is passed itself after those."""

    target: int
    function: str
    captured: tuple[Operand, ...]
    symbols: tuple[sym.Var, ...]


@dataclass(frozen=True)
class Jump:
    """Go to the instruction `to`, unless there is a condition and it holds."""

    to: int
    unless: Operand | None = None


@dataclass(frozen=True)
class Release:
    """Let go of registers that are not read again."""

    registers: tuple[int, ...]


@dataclass(frozen=True)
class Return:
    source: Operand


Instruction: TypeAlias = Run | Move | Item | Match | Invoke | Builtin | Close | Jump | Release | Return


@dataclass(frozen=True, eq=False)
class Routine:
    """A compiled graph function. Its arguments arrive in the first registers."""

    names: tuple[str, ...]
    params: tuple[ir.Type, ...]
    result: ir.Type
    registers: int
    code: tuple[Instruction, ...]
    public: bool = False
    attrs: ir.Attrs = ir.Attrs()  # noqa: RUF009  (it is immutable)

    @property
    def written(self) -> tuple[int, ...]:
        """The positions of the parameters whose tensors it overwrites."""
        return tuple(self.attrs.get("written_params", ()))

    def version_for(self, symbols: Mapping[sym.Var, int]) -> str | None:
        """The first of the routines specialised from this one that suits these values of its symbols."""
        for name, sizes in self.attrs.get("versions", ()):
            fixed = dict(sizes)
            if all(fixed.get(var.name, value) == value for var, value in symbols.items()):
                return str(name)
        return None


def operands_of(instruction: Instruction) -> tuple[Operand, ...]:
    match instruction:
        case Run(args=args) | Builtin(args=args) | Close(captured=args) | Match(sources=args):
            return args
        case Invoke(callee=callee, args=args):
            return (callee, *args)
        case Move(source=source) | Item(source=source) | Return(source=source):
            return (source,)
        case Jump(unless=cond) if cond is not None:
            return (cond,)
    return ()


def registers_of(operand: Operand) -> list[int]:
    if isinstance(operand, Pack):
        return [index for field in operand.fields for index in registers_of(field)]
    if isinstance(operand, View):
        return registers_of(operand.source)
    return [operand.index] if isinstance(operand, Reg) else []
