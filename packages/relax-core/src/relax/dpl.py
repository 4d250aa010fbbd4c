"""The pattern language, which the package relax-patterns implements."""

from relax.errors import PluginError as _PluginError

try:
    from relax_patterns.dpl import *  # noqa: F403
    from relax_patterns.dpl import __all__ as __all__
except ModuleNotFoundError as error:
    if error.name != "relax_patterns":
        raise
    raise _PluginError("relax.dpl is not installed; install the 'patterns' extra") from None
