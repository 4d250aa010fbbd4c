"""Layers and gradient rules, which the package relax-nn implements."""

from relax.errors import PluginError as _PluginError

try:
    from relax_nn.api import *  # noqa: F403
    from relax_nn.api import __all__ as __all__
except ModuleNotFoundError as error:
    if error.name != "relax_nn":
        raise
    raise _PluginError("relax.frontend.nn is not installed; install the 'nn' extra") from None
