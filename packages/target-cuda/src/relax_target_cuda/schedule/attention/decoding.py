"""Attention for a few queries, as in decoding (FlashDecoding).

The time goes into reading the keys and values. So all multiprocessors share the context, in *splits*, and the
query heads of a group use each key while it is in a register.

    a block for each head, each split, and each group of up to four queries:
        a team of lanes for each two keys, in which a lane has eight of their features:
            for each two keys of this team, and each query:
                score = query . key, added up over the team
                an online softmax, and sums += weight * value
        merge the teams' softmaxes, through shared memory
    a second launch: merge the splits' softmaxes, and store the epilogue

The number of splits does not depend on the length, so one graph serves every token.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from relax import sym, tir
from relax.sym import Dim
from relax_target_cuda.schedule.attention.heads import Heads
from relax_target_cuda.schedule.block import Block, power_of_two
from relax_target_cuda.schedule.maps import schedule_map
from relax_target_cuda.schedule.plan import Plan, at_least
from relax_target_cuda.schedule.vectors import Vectorizer
from relax_target_cuda.statements import WARP

_THREADS, _RESIDENT = 128, 2
"""The threads of a block, which is an estimate, and the blocks that ptxas must fit, at which none spills."""
_WIDTH = 8
"""The features of one lane, which are one vector of 16-bit floats."""
_MAX_QUERIES = 4
"""The most queries of one block. Each takes 16 registers of a thread, for itself and its sums."""
_MAX_GROUPS = 4
"""The most groups of queries, each of which reads all keys. An estimate: beyond it, tiles are better."""
_KEYS_AT_ONCE = 2
"""The keys that a team loads together, so that those loads overlap. An estimate."""
_BLOCKS_PER_MULTIPROCESSOR = 4
"""Sets the number of splits. An estimate of how many blocks it takes to hide the latency of memory."""
_MAX_SPLITS = 32
"""Limits the loop of the second launch, in which one thread merges all splits. An estimate."""


def schedule_decoding(plan: Plan, heads: Heads) -> Dim:
    """Write the launches for few queries, if the heads suit them. Returns the switch for when they run."""
    sizes = [size for size in (heads.depth.extent, heads.feature.extent) if isinstance(size, int)]
    # A team must fit in a warp, with whole vectors for each lane.
    suitable = [size for size in sizes if 0 < size <= WARP * _WIDTH and size % _WIDTH == 0]
    if len(suitable) < 2 or heads.dtype != "float32" or not heads.group:
        return 0
    return _Schedule(plan, heads, *suitable).write()


@dataclass(frozen=True)
class _Parts:
    """`count` softmaxes for one query and feature, each over some of the keys.

    `read` gives the peak, the total weight and the weighted sum of the part with a number.
    """

    count: Dim
    read: Callable[[Dim], list[tir.Expr]]

    def merged(self, heads: Heads) -> list[tir.Expr]:
        """The same three values for all the keys together."""

        def over_parts(op: str, term: Callable[..., tir.Expr]) -> tir.Expr:
            part = sym.Var("part", extent=self.count)
            return tir.Reduce.make(op, (term(*self.read(part)),), (part,))

        highest = over_parts("max", lambda peak, total, weighted: peak)
        base = heads.base(highest)
        return [
            highest,
            over_parts("sum", lambda peak, total, weighted: tir.exp(peak - base) * total),
            over_parts("sum", lambda peak, total, weighted: tir.exp(peak - base) * weighted),
        ]


class _Softmax:
    """A team's online softmax for each of `rows` queries. A lane has the sums of its own features."""

    def __init__(self, block: Block, heads: Heads, rows: int) -> None:
        self.block, self.heads, self.rows = block, heads, rows
        self.peaks, self.totals = (block.local((rows,), heads.dtype, name) for name in ("peak", "total"))
        self.sums = block.local((rows, _WIDTH), heads.dtype, "sums")
        with block.unrolled(rows) as row:
            block.store(self.peaks, row, heads.hidden)
            block.store(self.totals, row, 0)
            with block.unrolled(_WIDTH) as element:
                block.store(self.sums, (row, element), 0)

    def add(self, row: Dim, logits: list[tir.Expr], values: tir.Buffer) -> None:
        """Take in a few more keys for one query."""
        block = self.block
        highest = block.declare(self.peaks[row], "highest")
        for logit in logits:
            block.assign(highest, tir.max(highest, logit))
        base = block.let(self.heads.base(highest), "base")
        factor, *weights = (block.let(tir.exp(x - base), "weight") for x in (self.peaks[row], *logits))
        block.store(self.peaks, row, highest)
        block.store(self.totals, row, sum(weights, self.totals[row] * factor))
        with block.unrolled(_WIDTH) as element:
            total = self.sums[row, element] * factor
            for key, weight in enumerate(weights):
                total = tir.fma(weight, values[key, element], total)
            block.store(self.sums, (row, element), total)

    def to_shared_memory(self, team: Dim, member: Dim, members: int) -> Callable[[Dim, Dim], _Parts]:
        """Show all teams' softmaxes to the block. Returns what gives them for a query and a feature."""
        block, dtype, teams = self.block, self.heads.dtype, self.block.threads // members
        peaks, totals = (block.shared((teams, self.rows), dtype, name) for name in ("peaks", "totals"))
        sums = block.shared((teams, self.rows, members * _WIDTH), dtype, "sums")
        with block.unrolled(self.rows) as row:
            with block.only_if(sym.equal(member, 0)):
                block.store(peaks, (team, row), self.peaks[row])
                block.store(totals, (team, row), self.totals[row])
            with block.unrolled(_WIDTH) as element:
                block.store(sums, (team, row, member * _WIDTH + element), self.sums[row, element])
        block.barrier()
        return lambda i, feature: _Parts(teams, lambda t: [peaks[t, i], totals[t, i], sums[t, i, feature]])


class _Schedule:
    def __init__(self, plan: Plan, heads: Heads, depth: int, features: int) -> None:
        self.plan, self.heads, self.features = plan, heads, features
        self.members = power_of_two(max(depth, features) // _WIDTH)
        """The lanes of a team."""
        self.rows = int(sym.ceildiv(heads.group, sym.ceildiv(heads.group, _MAX_QUERIES)))
        """The queries of a block. They are divided evenly: six become two groups of three."""
        self.count, self.queries = tir.extent_of(heads.head), tir.extent_of(heads.query)

    def write(self) -> Dim:
        plan, heads, features = self.plan, self.heads, self.features
        enabled = plan.size(at_least(self.rows * _MAX_GROUPS, self.queries), "few")
        if sym.same(enabled, 0):
            return 0
        groups = plan.size(sym.ceildiv(self.queries, self.rows), "groups")
        blocks = plan.machine.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR
        wanted = blocks // sym.maximum(self.count * groups, 1)
        splits = plan.size(sym.maximum(sym.minimum(wanted, _MAX_SPLITS), 1), "splits")
        size = self.count * self.queries * splits * enabled
        peaks, totals = (plan.scratch(size, heads.dtype, name) for name in ("peaks", "totals"))
        sums = plan.scratch(size * features, heads.dtype, "sums")

        def places(head: Dim, query: Dim, split: Dim, feature: Dim) -> list[tir.Expr]:
            at = (head * self.queries + query) * splits + split
            return [peaks[at], totals[at], sums[at * features + feature]]

        blocks_of_splits = self.count * splits * groups * enabled
        with plan.phase("splits", blocks_of_splits, _THREADS, resident=_RESIDENT) as block:
            head, split, group = block.coordinates(head=self.count, split=splits, group=groups)
            top = group * self.rows
            of_teams = self._attend(block, head, top, split, splits)
            with block.strided(self.rows * features, block.thread, _THREADS, unroll=False) as item:
                row, feature = block.name(item // features, "row"), block.name(item % features, "feature")
                with block.only_if(top + row < self.queries):
                    scalar = Vectorizer(block)
                    merged = map(scalar, of_teams(row, feature).merged(heads))
                    peak, total, weighted = zip(places(head, top + row, split, feature), merged)
                    scalar.store(*weighted)
                    with block.when(sym.equal(feature, 0)):  # these two are the same for all features
                        scalar.store(*peak)
                        scalar.store(*total)

        of_splits = _Parts(splits, lambda split: places(heads.head, heads.query, split, heads.feature))
        _, total_weight, weighted_sum = of_splits.merged(heads)
        result = heads.normalised(weighted_sum, total_weight)
        value = tir.substitute(heads.epilogue.value, {heads.result: result})
        schedule_map(plan, replace(heads.epilogue, value=value), enabled)
        return enabled

    def _attend(
        self, block: Block, head: Dim, top: Dim, split: Dim, splits: Dim
    ) -> Callable[[Dim, Dim], _Parts]:
        """Go through one split of the keys, for the queries from `top` on."""
        heads, teams = self.heads, _THREADS // self.members
        member = block.name(block.thread % self.members, "member", self.members)
        team = block.name(block.thread // self.members, "team", teams)

        def load(
            formula: tir.Expr, along: sym.Var, axis: sym.Var, start: Dim, count: int, end: Dim
        ) -> tir.Buffer:
            """This lane's features, `along` that axis, of `count` queries, keys or values. Past `end`, 0."""
            loaded, vector = block.local((count, _WIDTH), heads.dtype, "loaded"), Vectorizer(block, _WIDTH)
            with block.unrolled(count) as i:
                indices = {heads.head: head, axis: start + i, along: member * _WIDTH + vector.element}
                exists = sym.simplify(sym.all_of([start + i < end, member * _WIDTH < tir.extent_of(along)]))
                zero = tir.const(0, heads.dtype)
                value = vector(tir.if_then_else(exists, tir.substitute(formula, indices), zero))
                with vector.each_element():
                    block.store(loaded, (i, vector.element), value)
            return loaded

        # A step is the keys that all teams of a block take at once. The splits take the steps in rotation,
        # so that each has a fair share of a context of any length.
        (first, end), stride = heads.visible(block, head, top, self.rows), teams * _KEYS_AT_ONCE
        steps = block.name(sym.ceildiv(sym.maximum(end - first, 0), stride), "steps")
        own_steps = block.name(sym.ceildiv(sym.maximum(steps - split, 0), splits), "own_steps")
        queries = load(heads.q, heads.depth, heads.query, top, self.rows, self.queries)
        softmax = _Softmax(block, heads, self.rows)
        with block.loop(own_steps, "step") as step:
            start = block.name(first + (step * splits + split) * stride + team * _KEYS_AT_ONCE, "start")
            keys = load(heads.k, heads.depth, heads.key, start, _KEYS_AT_ONCE, end)
            values = load(heads.v, heads.feature, heads.key, start, _KEYS_AT_ONCE, end)
            with block.unrolled(self.rows, "row") as row:
                scores = [self._score(block, queries, row, keys, j) for j in range(_KEYS_AT_ONCE)]
                logits = [
                    block.let(heads.logit_at(head, top + row, start + j, score, start + j < end), "logit")
                    for j, score in enumerate(scores)
                ]
                softmax.add(row, logits, values)
        return softmax.to_shared_memory(team, member, self.members)

    def _score(self, block: Block, queries: tir.Buffer, row: Dim, keys: tir.Buffer, key: int) -> tir.Expr:
        score = block.declare(tir.const(0, self.heads.dtype), "score")
        with block.unrolled(_WIDTH) as element:
            block.assign(score, tir.fma(queries[row, element], keys[key, element], score))
        block.all_reduce("sum", score, self.members)
        return score
