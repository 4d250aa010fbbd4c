"""Reverse-mode differentiation.

An operator's gradient is derived from its definition: `primitives` differentiates the formula of one
element, `transposing` turns each read into a sum, and `kernels` chains those through the stages. `rules`
covers loop programs, and operators whose gradient has a faster form. `adjoint` sweeps a whole function.
"""

from relax_nn.gradient import rules
from relax_nn.gradient.registry import register_gradient, register_te_gradient

__all__ = ["register_gradient", "register_te_gradient", "rules"]
