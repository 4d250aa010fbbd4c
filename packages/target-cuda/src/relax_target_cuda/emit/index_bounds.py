"""How large a kernel's indices can get.

A GPU's integers are 32 bits wide, and 64-bit indices cost registers and time. So indices are printed as
`index_t`, and the runner takes the 64-bit build of a kernel only for sizes at which they may not fit.
"""

from __future__ import annotations

from collections.abc import Iterable

from relax import sym, tir
from relax.sym import Dim, Terms, from_terms


def _envelope(bounds: Iterable[Dim]) -> Dim:
    """A polynomial that is no less than any of these, whose atoms and coefficients are not negative."""
    terms: Terms = {}
    for bound in bounds:
        for monomial, coefficient in sym.terms_of(bound).items():
            terms[monomial] = max(terms.get(monomial, 0), coefficient)
    return from_terms(terms)


class IndexBounds:
    """Bounds on the magnitude of indices, as polynomials in `sizes`.

    Every term counts as positive, so a bound also covers each partial result on the way to the index.
    """

    def __init__(self, sizes: Iterable[sym.Var]) -> None:
        self._sizes = frozenset(sizes)
        self._bounds: dict[Dim, Dim | None] = {}

    def limit(self, var: sym.Var, dim: Dim) -> None:
        """Note that `var` never exceeds `dim`."""
        self._bounds[var] = self.of(dim)

    def of(self, dim: Dim) -> Dim | None:
        """The bound of `dim`, or None if it depends on data, and so always needs 64 bits."""
        if dim not in self._bounds:
            self._bounds[dim] = self._atom(dim) if isinstance(dim, sym.Atom) else self._polynomial(dim)
        return self._bounds[dim]

    def overall(self) -> Dim:
        """The bound of all the indices that were asked about."""
        return _envelope(bound for bound in self._bounds.values() if bound is not None)

    def _all(self, dims: Iterable[Dim]) -> list[Dim] | None:
        bounds = list(map(self.of, dims))
        known = [bound for bound in bounds if bound is not None]
        return known if len(known) == len(bounds) else None

    def _polynomial(self, dim: Dim) -> Dim | None:
        terms = []
        for monomial, coefficient in sym.terms_of(dim).items():
            if (factors := self._all(monomial)) is None:
                return None
            terms.append(sym.product(factors) * abs(coefficient))
        return sym.total(terms)

    def _atom(self, atom: sym.Atom) -> Dim | None:
        if isinstance(atom, tir.Value):  # of values from data, only a checked index has a bound
            return self.of(atom.expr.dims[1]) if isinstance(atom.expr, tir.Checked) else None
        if not isinstance(atom, sym.Apply):
            return abs(atom)
        if (bounds := self._all(atom.args)) is None:
            return None
        if atom.op == "floormod":
            return bounds[1]
        if atom.op != "floordiv":
            return _envelope(bounds)
        divisor = atom.args[1]
        if not sym.free_vars(divisor) <= self._sizes or sym.bounds(divisor)[0] < 0:
            return bounds[0]  # the host cannot know this divisor, but dividing makes nothing larger
        # The quotient is kept as one atom, since simplifying it could bring in negative coefficients.
        rounded_up = (bounds[0] + bounds[1], sym.maximum(divisor, 1))
        if isinstance(rounded_up[0], int) and isinstance(rounded_up[1], int):
            return rounded_up[0] // rounded_up[1]
        return sym.Apply.make("floordiv", rounded_up, 0, float("inf"))
