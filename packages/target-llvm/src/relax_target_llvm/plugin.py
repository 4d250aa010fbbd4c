"""The entry point that core loads. It must not import llvmlite."""

from relax.plugins import hookimpl

RELAX_API_VERSION = 1


@hookimpl
def relax_targets() -> dict[str, str]:
    return {"llvm": "relax_target_llvm.backend:LLVMBackend"}
