"""Reverse-mode differentiation.

`adjoint` is the pass. `sweep` goes through a function backwards, and `calls` finds what each call passes to
its operands. Most operators have no rule of their own, because their gradient is derived from their
definition: `primitives` differentiates the formula of one element, `transposing` turns each read in it into a
sum, and `kernels` chains those through the operator's stages. `rules` covers loop programs, and the operators
whose gradient has a faster form.
"""

from relax_nn.gradient import rules
from relax_nn.gradient.registry import register_gradient, register_te_gradient

__all__ = ["register_gradient", "register_te_gradient", "rules"]
