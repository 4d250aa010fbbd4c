"""Whether a module follows the rules of the language."""

from relax.errors import IRError
from relax.ir.expr import Function
from relax.ir.module import IRModule
from relax.ir.traversal import free_vars


def check_well_formed(mod: IRModule) -> None:
    """Raise an IRError that names the first rule which `mod` breaks."""
    for name, func in mod.functions.items():
        if isinstance(func, Function) and (unbound := free_vars(func)):
            raise IRError(f"the function '{name}' uses the unbound variable '{unbound[0].name_hint}'")
