"""What GPU schedules add to the kernel IR. A `Load` among a statement's fields is an address."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from relax import sym, tir
from relax.sym import Dim
from relax_target_cuda.instructions import MatrixInstruction

WARP = 32
"""The threads that a multiprocessor runs in lockstep."""
VECTOR_BYTES = 16
"""The widest access to memory. Every buffer starts on a multiple of it."""


@dataclass(frozen=True, eq=False)
class Let(tir.Stmt):
    """Name an index, which keeps the polynomials that use it small."""

    var: sym.Var
    index: tir.Expr

    def exprs(self) -> tuple[tir.Expr, ...]:
        return tir.as_expr(self.var), self.index


class Unrolled(tir.For):
    """A loop that is unrolled, so that the local buffers which it indexes stay in registers."""


class Rolled(tir.For):
    """A loop that the compiler must not unroll, since that would take too many registers."""


@dataclass(frozen=True, eq=False)
class Shared(tir.Stmt):
    """A buffer that all threads of the block see, `start` bytes into their shared memory."""

    buffer: tir.Buffer
    start: int

    @property
    def title(self) -> str:
        return f"{self.buffer.name}: {self.buffer.dtype}{list(self.buffer.shape)} = shared"


class Barrier(tir.Stmt):
    """Wait for all threads of the block."""


class WarpBarrier(tir.Stmt):
    """Wait for all threads of the warp."""


@dataclass(frozen=True, eq=False)
class Copy(tir.Stmt):
    """Move `count` adjacent, aligned elements of the source at once. Bytes may go into words."""

    target: tir.Expr
    source: tir.Expr
    count: int

    def exprs(self) -> tuple[tir.Expr, ...]:
        return self.target, self.source


@dataclass(frozen=True, eq=False)
class Fetch(tir.Stmt):
    """Start a copy from global to shared memory (`cp.async`). It is done once a `Wait` has covered it.

    Unless it is `wanted`, the source is not read, and the target gets zeros.
    """

    target: tir.Expr
    source: tir.Expr
    count: int
    wanted: tir.Expr

    def exprs(self) -> tuple[tir.Expr, ...]:
        return self.target, self.source, self.wanted


class Commit(tir.Stmt):
    """Make one group of the fetches that this thread has started since the last `Commit`."""


@dataclass(frozen=True, eq=False)
class Wait(tir.Stmt):
    """Wait for all of this thread's groups of fetches but the last `pending`."""

    pending: int

    def exprs(self) -> tuple[tir.Expr, ...]:
        return (tir.const(self.pending),)


@dataclass(frozen=True, eq=False)
class Exchange(tir.Stmt):
    """A shuffle: declare `register` as the `value` of the lane whose number is ours XOR `distance`."""

    register: tir.Register
    value: tir.Expr
    distance: int

    def exprs(self) -> tuple[tir.Expr, ...]:
        return self.register, self.value, tir.const(self.distance)


@dataclass(frozen=True, eq=False)
class LoadMatrices(tir.Stmt):
    """`ldmatrix`: a warp reads four matrices of 8 rows and 16 bytes. Each lane names one `row`."""

    fragments: tir.Expr
    row: tir.Expr
    transposed: bool

    def exprs(self) -> tuple[tir.Expr, ...]:
        return self.fragments, self.row


@dataclass(frozen=True, eq=False)
class Mma(tir.Stmt):
    """`mma.sync`: a warp adds the product of two fragments to 16 by 8 `sums`."""

    instruction: MatrixInstruction
    sums: tir.Expr
    a: tir.Expr
    b: tir.Expr

    def exprs(self) -> tuple[tir.Expr, ...]:
        return self.sums, self.a, self.b


@dataclass(frozen=True, eq=False)
class HopperCall(tir.Stmt):
    """A call of the function `title` of `hopper.cuh`."""

    title: str
    args: tuple[tir.Expr, ...]

    def exprs(self) -> tuple[tir.Expr, ...]:
        return self.args


@dataclass(frozen=True, eq=False)
class Phase:
    """One launch of a kernel: `body` runs for each `thread` in each of `blocks` blocks, which may be none."""

    name: str
    blocks: Dim
    threads: int
    block: sym.Var
    thread: sym.Var
    shared_bytes: int
    body: tir.Body
    resident: int | None = None
    """How many blocks should fit on a multiprocessor, which sets their registers. Otherwise ptxas guesses."""
    needs_hopper: bool = False
    """Whether it runs only on sm_90, and only if that device passes the self-test of `wgmma`."""
    replaces: int | None = None
    """The position of a launch that computes the same, and is left out whenever this one runs."""

    @cached_property
    def wgmma(self) -> str | None:
        """The form of the instruction `wgmma` that it uses, if any, for the self-test."""
        calls = (stmt.title for stmt in tir.walk(self.body) if isinstance(stmt, HopperCall))
        return next((title for title in calls if title.startswith("wgmma")), None)

    @cached_property
    def vars(self) -> set[sym.Var]:
        used = (expr.vars for stmt in tir.walk(self.body) for expr in stmt.exprs())
        return set(sym.free_vars(self.blocks)).union(*used)


@dataclass(frozen=True, eq=False)
class Scheduled:
    """A kernel as launches that run one after another. Each is passed all the buffers, and `passed`.

    `sizes` says what each symbol is in terms of the `PrimFunc`'s own, for the host to work out.
    """

    inputs: tuple[tir.Buffer, ...]
    outputs: tuple[tir.Buffer, ...]
    workspace: tuple[tir.Buffer, ...]
    sizes: dict[sym.Var, Dim]
    phases: tuple[Phase, ...]
    schedule: str

    def description(self) -> dict[str, str]:
        """For `relax explain`: the schedule, and the instruction that its products run on."""
        if self.schedule not in ("contraction", "attention"):
            return {"schedule": self.schedule}
        if any(phase.wgmma for phase in self.phases):
            return {"schedule": self.schedule, "instruction": "wgmma"}
        on_tensor_cores = any(isinstance(stmt, Mma) for phase in self.phases for stmt in tir.walk(phase.body))
        return {"schedule": self.schedule, "instruction": "mma.sync" if on_tensor_cores else "fma"}

    @cached_property
    def passed(self) -> tuple[sym.Var, ...]:
        """The sizes that threads use."""
        used = set[sym.Var]().union(*(phase.vars for phase in self.phases))
        return tuple(size for size in self.sizes if size in used)

    def text(self, name: str) -> str:
        buffers, symbols = (*self.inputs, *self.outputs), self.passed
        return "\n\n".join(
            f"# {phase.blocks} blocks of {phase.threads} threads\n"
            + tir.kernel_text(
                tir.Kernel(buffers, symbols, phase.body, self.workspace), f"{name}_{phase.name}"
            )
            for phase in self.phases
        )
