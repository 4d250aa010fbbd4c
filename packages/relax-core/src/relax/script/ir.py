"""The words of modules, imported as `I`."""

from relax.ir import GlobalVar
from relax.script.parsing.decorators import ir_module
from relax.script.words import directive

__all__ = ["GlobalVar", "ir_module", "meta_var", "module_attrs"]

module_attrs, meta_var = map(directive, ("module_attrs", "meta_var"))
