"""Large 16-bit products on Hopper (sm_90), where both loading and multiplying happen in the background.

The Tensor Memory Accelerator (TMA) copies a whole tile into shared memory. `wgmma` has a *warpgroup* of four
warps multiply tiles that lie there. A block has a tile of 128 by 256 sums, and its warps have two roles:

    the producer, one warp:                        the consumers, two warpgroups of 64 rows each:
        for each step of 64 along the depth:           for each step:
            wait until its stage is empty                  wait until its stage is full
            have TMA copy both tiles                       start four `wgmma`
                                                           wait for the step before, and mark its stage empty
    all: write the sums to shared memory, and store the epilogue of them

TMA knows a matrix by a *tensor map*, a record of its address, sizes and strides. A small launch writes those
beforehand, so that they follow the table of a graph with no help from the host.
"""

from __future__ import annotations

from dataclasses import dataclass

from relax import sym, tir
from relax.sym import Dim
from relax_target_cuda.schedule.block import Block
from relax_target_cuda.schedule.plan import Plan, at_least
from relax_target_cuda.schedule.product.epilogue import RESULT_PADDING, write_tile
from relax_target_cuda.schedule.product.feeds import is_busy
from relax_target_cuda.schedule.product.matrices import Matrices
from relax_target_cuda.schedule.product.staging import Operand, tile_in_bands
from relax_target_cuda.schedule.product.sums import SQUARE, position_in_mma
from relax_target_cuda.statements import VECTOR_BYTES, WARP, HopperCall

_GROUP_THREADS, _GROUP_ROWS, _COLUMNS, _WGMMA_DEPTH = 128, 64, 256, 16
"""The widest form of `wgmma`, m64n256k16. Its sums take 128 registers of each thread."""
_GROUPS = 2
"""The warpgroups of a block. ptxas reports 154 registers a thread, so a third would not fit."""
_ROWS, _CONSUMERS = _GROUPS * _GROUP_ROWS, _GROUPS * _GROUP_THREADS
_ELEMENT_BYTES = 2
_LINE = 64
"""The elements in a line of a tile. TMA permutes (swizzles) its 128 bytes, so that lines share no bank."""
_STAGES = 4
"""Each takes 48 KB, and no more fit in the 227 KB of shared memory that a block can have."""
_MIN_DEPTH = _STAGES * _LINE
"""A shorter product would not fill the pipeline."""
_MAP_BYTES = 128
_MAP_ROOM = 2 * _MAP_BYTES
"""A tensor map must start on a multiple of its size, and workspace promises less. This has room to spare."""
_MAX_COORDINATE = 1 << 31
"""TMA's coordinates have 32 bits and a sign."""


@dataclass(frozen=True)
class _Matrix:
    """An operand as a tensor map describes it. The first of `sizes` is contiguous, and has no stride."""

    start: tir.Expr
    sizes: tuple[Dim, Dim, Dim]
    strides: tuple[Dim, Dim]
    along_depth: bool

    @staticmethod
    def of(operand: Operand, batch: sym.Var) -> _Matrix | None:
        """None unless the operand is a plain batch of 16-bit matrices, whose rows start on 16 bytes."""
        load, (slow, fast) = operand.formula, operand.axes_in_memory
        is_half = load.dtype in ("float16", "bfloat16")
        if not isinstance(load, tir.Load) or not is_half or tir.FROM_DATA in load.vars:
            return None
        axes = fast, slow, batch
        unit, pitch, plane = (sym.stride_of(load.offset, axis) for axis in axes)
        if not sym.same(unit, 1) or pitch is None or plane is None or sym.free_vars(pitch, plane) & set(axes):
            return None
        start = tir.substitute(load, dict.fromkeys(axes, 0))
        assert isinstance(start, tir.Load)
        length, height, batches = map(tir.extent_of, axes)
        # A batch of one has no stride, but the map needs a valid one.
        strides = pitch, pitch * height if sym.same(batches, 1) else plane
        width = VECTOR_BYTES // _ELEMENT_BYTES
        are_aligned = all(sym.exact_quotient(dim, width) is not None for dim in (*strides, start.offset))
        are_positive = all(sym.nonnegative(stride) and not sym.same(stride, 0) for stride in strides)
        if not are_aligned or not are_positive:
            return None
        return _Matrix(start, (length, height, batches), strides, operand.along_depth)


def _call(block: Block, name: str, *args: tir.Operand) -> None:
    block.emit(HopperCall(name, tuple(map(tir.as_expr, args))))


def schedule_hopper(plan: Plan, matrices: Matrices, operands: tuple[Operand, Operand], enabled: Dim) -> None:
    """If the operands allow it, write launches that replace the one just written, where there is work enough.

    That one stays in the kernel, for later GPUs and for a device on which `wgmma` fails its self-test.
    """
    a, b = (_Matrix.of(operand, matrices.batch) for operand in operands)
    if not plan.machine.has_wgmma or a is None or b is None or not a.along_depth:
        return
    batches, rows, columns, depth = matrices.sizes
    down, across = (plan.size(sym.ceildiv(*pair), "tiles") for pair in ((rows, _ROWS), (columns, _COLUMNS)))
    enabled = sym.minimum(
        enabled,
        is_busy(plan, batches * down * across),
        at_least(columns, _COLUMNS // 2 + 1),
        at_least(depth, _MIN_DEPTH),
        at_least(_MAX_COORDINATE, batches + rows + columns + depth + _COLUMNS),
    )
    if sym.same(enabled := plan.size(enabled, "hopper"), 0):
        return
    replaced, maps = plan.last_phase, plan.scratch(2 * _MAP_ROOM, "uint8", "maps")
    with plan.phase("maps", enabled, WARP, needs_hopper=True) as block:
        draft = block.shared((2, _MAP_BYTES), "uint8", "draft")
        for side, (matrix, lines) in enumerate(((a, _ROWS), (b, _COLUMNS if b.along_depth else _LINE))):
            described = matrix.start, *matrix.sizes, *matrix.strides, lines
            _call(block, "write_tensor_map", maps[side * _MAP_ROOM], draft[side, 0], *described)
    blocks, threads = batches * down * across * enabled, _CONSUMERS + WARP
    with plan.phase("hopper", blocks, threads, resident=1, needs_hopper=True, replaces=replaced) as block:
        batch, tile = block.coordinates(batch=batches, tile=down * across)
        i, j = tile_in_bands(block, tile, down, across)
        corner = batch, i * _ROWS, j * _COLUMNS
        sums = block.local((_GROUP_ROWS * _COLUMNS // _GROUP_THREADS,), "float32", "sums")
        with block.reusing_shared():  # the sums will cover the stages, but do not reach the barriers
            _Pipeline(block, b, plan.size(sym.ceildiv(depth, _LINE), "steps")).write(maps, corner, sums)
        _store_results(block, matrices, corner, sums)


class _Pipeline:
    """The ring of stages. Each has two `mbarrier`s, by which the roles tell that it is full, and empty.

    A barrier goes through phases, and a thread waits for the end of one by its parity. Each time that the
    ring goes round is one phase.
    """

    def __init__(self, block: Block, b: _Matrix, steps: Dim) -> None:
        self.block, self.along_depth, self.steps, self.dtype = block, b.along_depth, steps, b.start.dtype
        # These come first, since the swizzle needs tiles to start on a multiple of 1024 bytes.
        self.a = block.shared((_STAGES, _ROWS, _LINE), self.dtype, "a_tiles")
        self.b = block.shared((_STAGES, _COLUMNS, _LINE), self.dtype, "b_tiles")
        self.full, self.empty = (block.shared((_STAGES,), "uint64", name) for name in ("full", "empty"))

    def write(self, maps: tir.Buffer, corner: tuple[Dim, Dim, Dim], sums: tir.Buffer) -> None:
        block = self.block
        with block.when(block.thread < _STAGES):  # one lane of each warp arrives at a barrier
            _call(block, "create_barrier", self.full[block.thread], 1)
            _call(block, "create_barrier", self.empty[block.thread], _CONSUMERS // WARP)
        with block.unrolled(int(sums.size)) as number:
            block.store(sums, number, 0)
        block.barrier()
        # Unless ptxas can see that whole warps take the branch, it waits for each wgmma before the next.
        own = tir.cast(block.thread // _GROUP_THREADS, "int32")
        group = block.declare(tir.Prim.make("of_first_lane", "int32", own))
        with block.when(group < _GROUPS):
            self._consume(sums, block.name(tir.as_index(group), "group", _GROUPS))
        with block.otherwise():
            self._produce(maps, corner)
        block.barrier()

    def _produce(self, maps: tir.Buffer, corner: tuple[Dim, Dim, Dim]) -> None:
        block, (batch, top, left), a_map, b_map = self.block, corner, maps[0], maps[_MAP_ROOM]
        for tensor_map in (a_map, b_map):
            _call(block, "acquire_tensor_map", tensor_map)
        with block.loop(self.steps, "step") as step:
            stage, k = block.name(step % _STAGES, "stage", _STAGES), step * _LINE
            # A new barrier counts as having ended the phase before its first, so the first round passes.
            _call(block, "wait_for_phase", self.empty[stage], (step // _STAGES + 1) % 2)
            with block.when(sym.equal(block.thread % WARP, 0)):
                full = self.full[stage]
                _call(block, "expect_bytes", full, (_ROWS + _COLUMNS) * _LINE * _ELEMENT_BYTES)
                _call(block, "copy_tile", self.a[stage, 0, 0], a_map, k, top, batch, full)
                if self.along_depth:
                    _call(block, "copy_tile", self.b[stage, 0, 0], b_map, k, left, batch, full)
                else:  # a line has only 64 columns, so the tile comes as four squares
                    for first in range(0, _COLUMNS, _LINE):
                        square = self.b[stage, first, 0]
                        _call(block, "copy_tile", square, b_map, left + first, k, batch, full)

    def _consume(self, sums: tir.Buffer, group: Dim) -> None:
        block, top = self.block, group * _GROUP_ROWS
        name = f"wgmma_{self.dtype}<{'false' if self.along_depth else 'true'}>"
        with block.loop(self.steps, "step") as step:
            stage = block.name(step % _STAGES, "stage", _STAGES)
            _call(block, "wait_for_phase", self.full[stage], step // _STAGES % 2)
            _call(block, "begin_wgmma")
            for k in range(0, _LINE, _WGMMA_DEPTH):
                b = self.b[stage, 0, k] if self.along_depth else self.b[stage, k, 0]
                _call(block, name, sums[0], self.a[stage, top, k], b)
            _call(block, "commit_wgmma")
            # This step stays under way, so that the tensor cores are never idle. The one before is done.
            _call(block, "wait_for_wgmma<1>")
            with block.only_if(step > 0, sym.equal(block.thread % WARP, 0)):
                _call(block, "arrive", self.empty[(step + _STAGES - 1) % _STAGES])
        _call(block, "wait_for_wgmma<0>")


def _store_results(block: Block, matrices: Matrices, corner: tuple[Dim, Dim, Dim], sums: tir.Buffer) -> None:
    """A warp has 16 rows, and its lanes have the same sums of each 8 columns as with `mma.sync`."""
    tile = block.shared((_ROWS, _COLUMNS + RESULT_PADDING), "float32", "result")
    with block.when(block.thread < _CONSUMERS), block.unrolled(int(sums.size)) as number:
        across, lower, odd = sym.unravel(number, (_COLUMNS // 8, 2, 2))
        row, column = position_in_mma(block.thread % WARP, lower, odd)
        block.store(tile, (block.thread // WARP * SQUARE + row, across * 8 + column), sums[number])
    block.barrier()
    write_tile(block, matrices.epilogue, corner, (_ROWS, _COLUMNS), matrices.result, lambda i, j: tile[i, j])
