"""From LLVM text to object code."""

from __future__ import annotations

import functools
import threading
from importlib import resources

import llvmlite.binding as llvm

from relax.errors import CompileError
from relax_target_llvm.emit.functions import function_attributes
from relax_target_llvm.machine import Machine

_SPIN_HINTS = {"x86_64": ("llvm.x86.sse2.pause", "", ""), "aarch64": ("llvm.aarch64.hint", "i32", "i32 1")}
_lock = threading.Lock()
"""A target machine holds state while it emits, so it serves one module at a time."""


@functools.cache
def initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


@functools.cache
def _target_machine(machine: Machine) -> llvm.TargetMachine:
    initialize()
    features = ",".join(f"+{feature}" for feature in sorted(machine.features))
    baseline = "x86-64" if machine.arch == "x86_64" else "generic"
    target = llvm.Target.from_triple(machine.triple)
    return target.create_target_machine(
        cpu=baseline, features=features, opt=2, reloc="pic", codemodel="small"
    )


def _parsed(text: str, machine: Machine) -> llvm.ModuleRef:
    target = _target_machine(machine)
    try:
        module = llvm.parse_assembly(text, llvm.create_context())
        module.triple, module.data_layout = machine.triple, str(target.target_data)
        module.verify()
    except RuntimeError as error:
        raise CompileError(f"LLVM rejects the generated code, which is a fault in Relax: {error}") from error
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options(speed_level=1)))
    return module


def object_code(text: str, machine: Machine) -> bytes:
    with _lock:
        return bytes(_target_machine(machine).emit_object(_parsed(text, machine)))


def assembly(text: str, machine: Machine) -> str:
    with _lock:
        return str(_target_machine(machine).emit_assembly(_parsed(text, machine)))


def runtime_text(machine: Machine) -> str:
    """The thread pool and the kernel loop, for this machine."""
    name, parameter, argument = _SPIN_HINTS[machine.arch]
    body = f"call void @{name}({argument})\nret void"
    hint = f"declare void @{name}({parameter})\ndefine internal void @spin_hint() #0 {{\n{body}\n}}"
    source = resources.files("relax_target_llvm").joinpath("runtime.ll").read_text()
    return "\n".join([source, hint, function_attributes(machine), ""])
