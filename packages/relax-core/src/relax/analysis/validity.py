"""The rules of the language as a yes or a no."""

from relax import ir
from relax.errors import NestingError, RelaxError


def well_formed(obj: ir.IRModule | ir.Function) -> bool:
    """Whether a module or a function follows the rules. `check_well_formed` says which one it breaks."""
    try:
        ir.check_well_formed(obj if isinstance(obj, ir.IRModule) else ir.IRModule.from_expr(obj))
    except NestingError:
        raise
    except RelaxError:
        return False
    return True
