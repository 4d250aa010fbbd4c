"""An attention seen as heads, queries, keys and features, and what its schedules share."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from relax import sym, tir
from relax.lowering import Attention, Nest, size_of, spread
from relax.sym import Dim
from relax_target_cuda.schedule.block import Block
from relax_target_cuda.schedule.plan import Plan
from relax_target_cuda.statements import WARP


class Heads:
    """An attention with its axes joined into five: `head`, `query`, `key`, `depth` and `feature`.

    A head is one of keys and values. Its queries are those of all the query heads that share it, so grouped
    heads need no case of their own. The depth is the axis of a score's sum, and a feature is one of a value.

    `logit` is a formula of `score`, the product of a query and a key, and holds the scale and any mask.
    `epilogue` stores a formula of `result`, the weighted sum of the values.
    """

    def __init__(self, plan: Plan, found: Attention) -> None:
        self.dtype, self._op = found.node.dtype, found.node.op
        self.head, self.query, self.depth = (
            sym.Var(name, extent=size_of(axes))
            for name, axes in (("head", found.batch), ("i", found.rows), ("d", found.product.axes))
        )
        self.key, self.feature = found.node.axes[0], found.feature
        self.group = int(size_of([axis for axis in found.rows if isinstance(axis.extent, int)]))
        """The fixed factor of the number of queries. In decoding, it is the query heads that share a key."""
        indices = spread(found.batch, self.head) | spread(found.rows, self.query)
        rewriter = tir.Rewriter(indices | spread(found.product.axes, self.depth))

        def regrouped(expr: tir.Expr) -> tir.Expr:
            return rewriter(plan.flattened(expr))

        self.q, self.k, self.v = map(regrouped, (found.query, found.key, found.node.args[1]))
        self.score, self.result = tir.Register("score", self.dtype), tir.Register("result", self.dtype)
        self.logit = regrouped(tir.substitute(found.node.args[0], {found.product: self.score}))
        place = regrouped(found.nest.place)
        assert isinstance(place, tir.Load)
        value = regrouped(tir.substitute(found.nest.value, {found.node: self.result}))
        self.epilogue = Nest((self.head, self.query, self.feature), place, value)
        self.hidden = tir.identity("max", self.dtype)
        """The logit of a key that a query does not see, which is minus infinity."""

    def logit_at(
        self, head: Dim, query: Dim, key: Dim, score: tir.Expr, is_wanted: sym.Truth = True
    ) -> tir.Expr:
        """The logit for a score. Past the last query or key it is hidden, and reads no mask."""
        inside = sym.all_of([is_wanted, query < tir.extent_of(self.query), key < tir.extent_of(self.key)])
        logit = tir.substitute(
            self.logit, {self.head: head, self.query: query, self.key: key, self.score: score}
        )
        return tir.if_then_else(inside, logit, self.hidden)

    def base(self, peak: tir.Expr) -> tir.Expr:
        """What to subtract from logits. While all keys are hidden, their weights must be 0 and not NaN."""
        return tir.select(peak == self.hidden, 0, peak)

    def normalised(self, weighted: tir.Expr, total: tir.Expr) -> tir.Expr:
        """The weighted sum divided by the total weight, or 0 where the kind of reduction asks for that."""
        if self._op == "softmax_dot_or_zero":  # for NaN too
            return tir.select(total > 0, weighted / total, 0)
        if self._op == "softmax_dot_or_hidden":  # only if all keys are hidden
            return tir.select(total != 0, weighted / total, 0)
        # A row of hidden keys is 0 / 0, as its softmax is. One with no keys is an empty sum.
        return tir.select(tir.extent_of(self.key) > 0, weighted / total, 0)

    def _gaps(self) -> Iterator[Dim]:
        """For each mask that depends on positions alone, the integer that is negative where it shows a key.

        For the causal mask `key <= query`, that is `key - query - 1`.
        """
        logit = self.logit
        while isinstance(logit, tir.Prim) and logit.op == "select" and logit.args[2] is self.hidden:
            shown, logit, _ = logit.args
            if isinstance(shown, tir.Compare) and shown.op == "<" and tir.FROM_DATA not in shown.vars:
                yield shown.dims[0]

    def visible(self, block: Block, head: Dim, top: Dim, count: int) -> tuple[Dim, Dim]:
        """The first key and the end of the keys that any of `count` queries sees, from the query `top` on.

        A causal mask or a window hides the rest. Grouped heads may put the queries' positions in any order,
        so the lanes of each warp work out the edge of every query, and reduce those.
        """
        keys, last = tir.extent_of(self.key), tir.extent_of(self.query) - 1
        first: Dim = 0
        end = keys
        queries = [sym.minimum(top + (block.thread % WARP + i) % count, last) for i in range(0, count, WARP)]

        def furthest(op: str, edge: Dim) -> Dim:
            edges = [sym.substitute(edge, {self.head: head, self.query: query}) for query in queries]
            own = functools.reduce(sym.maximum if op == "max" else sym.minimum, edges)
            block.all_reduce(op, result := block.declare(tir.as_expr(own), "edge"), WARP)
            return sym.minimum(sym.maximum(tir.as_index(result), 0), keys)

        for gap in self._gaps():
            stride = sym.stride_of(gap, self.key)
            if sym.same(stride, 1):  # the gap is `key - edge`, so later keys are hidden
                end = block.name(sym.minimum(furthest("max", self.key - gap), end), "end", keys + 1)
            elif sym.same(stride, -1):  # the gap is `edge - 1 - key`, so earlier keys are hidden
                first = block.name(sym.maximum(furthest("min", gap + self.key + 1), first), "first", keys + 1)
        return first, end
