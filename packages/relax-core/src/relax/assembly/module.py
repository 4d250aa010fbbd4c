"""Assembling a whole module."""

from __future__ import annotations

from relax import ir
from relax.assembly.kernels import AddKernel as AddKernel
from relax.assembly.kernels import Kernels
from relax.assembly.routines import RoutineWriter
from relax.host import Routine
from relax.runtime import Backend, Executable, drop_pages


def assemble(mod: ir.IRModule, backend: Backend, add_kernel: AddKernel | None = None) -> Executable:
    """The executable for a module that has been through `StaticPlanBlockMemory`. `backend` must be new."""
    kernels, routines = Kernels(mod, backend, add_kernel), dict[str, Routine]()
    graphs = {name: func for name, func in mod.functions.items() if isinstance(func, ir.Function)}
    # To the passes a specialised version is an entry point, but callers reach it through its function alone.
    versions = {version for func in graphs.values() for version, _ in func.attrs.get("versions", ())}
    public = set(mod.entry_points()) - versions
    for constant in (
        x for func in graphs.values() for x in ir.post_order(func) if isinstance(x, ir.Constant)
    ):
        drop_pages(constant.data)  # what the passes looked at would stay in memory until its turn came
    with backend.weights.filling():
        kernels.show_shared_constants(graphs.values())
        for name, func in graphs.items():
            routines[name] = RoutineWriter(kernels, routines, name).write(func, [], name in public)
        backend.add_routines(routines, kernels.constants)
        return Executable(str(backend.target), routines, kernels.constants, backend.finish())
