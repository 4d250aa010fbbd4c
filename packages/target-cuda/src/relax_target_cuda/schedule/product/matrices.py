"""A contraction seen as a batch of matrix products, each group of its axes joined into one."""

from __future__ import annotations

from dataclasses import dataclass

from relax import sym, tir
from relax.lowering import Contraction, Nest, size_of, spread
from relax.sym import Dim
from relax_target_cuda.schedule.plan import Plan


@dataclass(frozen=True)
class Matrices:
    """For each `batch`, `row` and `column`, `result` is the sum over `depth` of `a * b`.

    `epilogue` stores a formula of that result. In a convolution, a row is an output pixel and the depth is a
    window's channels, so `a` is a formula that finds the input's element (implicit im2col).

    The epilogue is flattened. The operands are not, so that constant ones can still be evaluated.
    """

    batch: sym.Var
    row: sym.Var
    column: sym.Var
    depth: sym.Var
    a: tir.Expr
    b: tir.Expr
    result: tir.Register
    epilogue: Nest

    @staticmethod
    def of(plan: Plan, found: Contraction) -> Matrices:
        groups = (found.batch, found.rows, found.columns, found.node.axes)
        batch, row, column, depth = joined = [
            sym.Var(name, extent=size_of(axes)) for name, axes in zip(("batch", "m", "n", "k"), groups)
        ]
        regrouped = tir.Rewriter(
            {a: i for axes, var in zip(groups, joined) for a, i in spread(axes, var).items()}
        )
        place, value = (regrouped(plan.flattened(expr)) for expr in (found.nest.place, found.epilogue))
        assert isinstance(place, tir.Load)
        epilogue = Nest((batch, row, column), place, value)
        return Matrices(
            batch, row, column, depth, regrouped(found.a), regrouped(found.b), found.total, epilogue
        )

    @property
    def sizes(self) -> list[Dim]:
        """The numbers of batches, rows and columns, and the depth."""
        return list(map(tir.extent_of, (self.batch, self.row, self.column, self.depth)))
