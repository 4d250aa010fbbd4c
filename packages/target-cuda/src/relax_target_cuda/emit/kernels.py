"""Scheduled kernels as CUDA C: a function for each phase."""

from __future__ import annotations

from dataclasses import dataclass

from relax import dtypes, sym, tir
from relax.errors import CompileError
from relax.sym import Dim
from relax_target_cuda import nvrtc
from relax_target_cuda import statements as gpu
from relax_target_cuda.emit.expressions import ExpressionWriter, identifier
from relax_target_cuda.emit.index_bounds import IndexBounds
from relax_target_cuda.emit.primitives import memory_type, register_type

_MAX_NAME_LENGTH = 60
"""The name of a fused kernel lists its operators, and is cut to this many characters."""


@dataclass(frozen=True)
class Source:
    text: str
    functions: list[str]
    """The name of each phase."""
    checks: list[tuple[bool, str]]
    """For each check from number 1 on, whether it is of an index, and its message."""
    index_bound: Dim
    """No index is greater than this, which is in terms of the kernel's `sizes`."""


def _listed(items: list[str]) -> str:
    return "\n    " + ",\n    ".join(items)


class _Writer(ExpressionWriter):
    def function(self, name: str, kernel: gpu.Scheduled, phase: gpu.Phase) -> str:
        """The C of one launch: a function for the work of a block, and the entry point that calls it."""
        buffers = {self.name(b): f"const {memory_type(b.dtype)}*" for b in kernel.inputs}
        buffers |= {self.name(b): f"{memory_type(b.dtype)}*" for b in kernel.outputs + kernel.workspace}
        sizes = list(map(self.index, kernel.passed))
        self.bounds.limit(phase.block, phase.blocks)
        self.bounds.limit(phase.thread, phase.threads)
        self._block_function(name, phase, buffers, sizes)
        self.lines.append("")
        self._entry_point(name, phase, buffers, sizes)
        return "\n".join(self.lines)

    def _block_function(self, name: str, phase: gpu.Phase, buffers: dict[str, str], sizes: list[str]) -> None:
        # An address that comes from the table could be anything, as far as the compiler knows. So it is told
        # that the buffers are in global memory and do not overlap.
        params = [f"{pointer} __restrict__ {buffer}" for buffer, pointer in buffers.items()]
        params += [f"const index_t {size}" for size in (*sizes, self.index(phase.block))]
        params += ["Report* report", "int64 step"]
        self.lines.append(f"DEVICE void {name}_block({_listed(params)}) {{")
        self.lines += [f"  ASSUME_GLOBAL({buffer});" for buffer in buffers]
        if phase.thread in phase.vars:
            self.lines.append(f"  const index_t {self.index(phase.thread)} = threadIdx.x;")
        self.body(phase.body)
        self.lines.append("}")

    def _entry_point(self, name: str, phase: gpu.Phase, buffers: dict[str, str], sizes: list[str]) -> None:
        """It looks up the arguments that a graph keeps in its table, which `runtime.replay` describes.

        Every parameter has 8 bytes, so that the runner can pass them all from one array.
        """
        params = [f"{pointer} {buffer}" for buffer, pointer in buffers.items()]
        params += [f"int64 {size}" for size in sizes]
        params += ["Report* report", "int64 step", "int64 first_block", "const int64* table"]
        # Weights and slots stay where they are, but a kernel cannot tell which of its buffers those are.
        values = [f"address_of(table, {buffer})" for buffer in buffers]
        values += [f"size_of(table, {size})" for size in sizes]
        values += ["first_block + blockIdx.x", "address_of(table, report)", "step"]
        launch_bounds = f"{phase.threads}, {phase.resident}" if phase.resident else phase.threads
        self.lines.append(f"KERNEL({launch_bounds}) {name}({_listed(params)}) {{")
        if not isinstance(phase.blocks, int):  # a graph may launch more blocks than this call needs
            needed = f"size_of(table, {self.index(phase.blocks)})"
            self.lines.append(f"  if (first_block + blockIdx.x >= {needed}) return;")
        self.lines += [f"  {name}_block({_listed(values)});", "}"]

    def body(self, body: tir.Body) -> None:
        with self.nested() as lines:
            for stmt in body:
                self.begin(*stmt.exprs())
                self.lines.append(self._statement(stmt))
        self.lines += lines

    def _statement(self, stmt: tir.Stmt) -> str:
        """Write what leads up to the last line of `stmt`, and return that."""
        match stmt:
            case tir.Store(target, value):
                return f"{self.place(target)} = {self.stored(value)};"
            case tir.Declare(register, value):
                return f"{register_type(register.dtype)} {self.name(register)} = {self.value(value)};"
            case tir.Assign(register, value):
                return f"{self.name(register)} = {self.value(value)};"
            case tir.Allocate(buffer):
                return f"alignas(16) {memory_type(buffer.dtype)} {self.name(buffer)}[{buffer.size or 1}];"
            case tir.Check(cond, message):
                holds, number = self.value(cond), self.check_number(False, message)
                return f"if (!{holds}) fail(report, step, {number}, 0, 0);"
            case tir.For() | tir.If() | tir.While():
                self._open(stmt)
                return "}"
        return self._gpu_statement(stmt)

    def _open(self, stmt: tir.For | tir.If | tir.While) -> None:
        """Write a loop or a branch, but for its closing brace."""
        if isinstance(stmt, tir.For):
            name, extent = self.name(stmt.var), self.index(tir.extent_of(stmt.var))
            self.bounds.limit(stmt.var, tir.extent_of(stmt.var))
            self.lines += ["#pragma unroll"] * isinstance(stmt, gpu.Unrolled)
            self.lines += ["#pragma unroll 1"] * isinstance(stmt, gpu.Rolled)
            self.lines.append(f"for ({self.index_type(stmt.var)} {name} = 0; {name} < {extent}; ++{name}) {{")
        elif isinstance(stmt, tir.If):
            cond = self.value(stmt.cond)
            has_parentheses = isinstance(stmt.cond, tir.Compare) and cond[0] == "("
            self.lines.append(f"if {cond} {{" if has_parentheses else f"if ({cond}) {{")
        else:
            self.lines.append("while (true) {")
            with self.nested() as test:
                test.append(f"if (!{self.value(stmt.cond)}) break;")
            self.lines += test
        first, *others = stmt.bodies()
        self.body(first)
        for other in filter(None, others):
            self.lines.append("} else {")
            self.body(other)

    def _gpu_statement(self, stmt: tir.Stmt) -> str:
        match stmt:
            case gpu.Let(var, index):
                dim = tir.as_index(index)
                self.bounds.limit(var, dim if var.extent is None else var.extent)
                return f"const {self.index_type(var)} {self.name(var)} = {self.index(dim)};"
            case gpu.Shared(buffer, start):
                pointer = f"{memory_type(buffer.dtype)}*"
                return f"{pointer} const {self.name(buffer)} = ({pointer})(shared_memory + {start});"
            case gpu.Barrier():
                return "__syncthreads();"
            case gpu.WarpBarrier():
                return "__syncwarp();"
            case gpu.HopperCall(title, args):
                given = (
                    f"&{self.place(arg)}" if isinstance(arg, tir.Load) else self.value(arg) for arg in args
                )
                return f"{title}({', '.join(given)});"
            case gpu.Copy(target, source, count):
                return f"copy<{count}>(&{self.place(target)}, &{self.place(source)});"
            case gpu.Fetch(target, source, count, wanted):
                arguments = f"&{self.place(target)}, &{self.place(source)}, {self.value(wanted)}"
                return f"start_copy<{count * dtypes.itemsize(target.dtype)}>({arguments});"
            case gpu.Commit():
                return "commit_copies();"
            case gpu.Wait(pending):
                return f"wait_for_copies<{pending}>();"
            case gpu.Exchange(register, value, distance):
                other = f"exchange({self.value(value)}, {distance})"
                return f"const {register_type(register.dtype)} {self.name(register)} = {other};"
            case gpu.LoadMatrices(fragments, row, transposed):
                return (
                    f"load_matrices<{str(transposed).lower()}>(&{self.place(fragments)}, &{self.place(row)});"
                )
            case gpu.Mma(instruction):
                addresses = (f"&{self.place(part)}" for part in stmt.exprs())
                return f"{instruction.function}({', '.join(addresses)});"
        raise CompileError(f"the cuda target has no code for a {type(stmt).__name__} statement")


def emit_kernel(kernel: gpu.Scheduled, name: str) -> Source:
    bounds, checks = IndexBounds(kernel.sizes), list[tuple[bool, str]]()
    stem = identifier(name)[:_MAX_NAME_LENGTH].rstrip("_")
    names = [f"{stem}_{phase.name}{position}" for position, phase in enumerate(kernel.phases)]
    texts = [_Writer(bounds, checks).function(own, kernel, phase) for own, phase in zip(names, kernel.phases)]
    if any(phase.needs_hopper for phase in kernel.phases):
        texts.insert(0, nvrtc.header("hopper.cuh"))
    return Source("\n\n".join(texts) + "\n", names, checks, sym.as_dim(bounds.overall()))
