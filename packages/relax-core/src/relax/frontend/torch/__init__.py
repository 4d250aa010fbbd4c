"""The PyTorch importer, which the package relax-frontend-torch implements."""

from relax.errors import PluginError as _PluginError

try:
    from relax_frontend_torch.exported import from_exported_program
    from relax_frontend_torch.modules import from_fx, from_pytorch
except ModuleNotFoundError as error:
    if error.name not in ("relax_frontend_torch", "torch"):
        raise
    raise _PluginError("relax.frontend.torch is not installed; install the 'torch' extra") from None

__all__ = ["from_exported_program", "from_fx", "from_pytorch"]
