"""`relax.compile` and `relax.build`, which tie the stages together."""

from relax.driver.compiling import build, compile, import_model
from relax.driver.loading import load
from relax.driver.model import Model, TensorSpec, signature

__all__ = ["Model", "TensorSpec", "build", "compile", "import_model", "load", "signature"]
