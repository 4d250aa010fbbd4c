"""`CompressSparseWeights`: products with mostly-zero constants skip the zeros."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from relax import ir, op, sym
from relax.errors import PassError
from relax.transform import PassContext, Sequential, module_pass
from relax_patterns.dpl import Match, Rule
from relax_patterns.passes import decompose
from relax_patterns.passes.constants import Array, array_of
from relax_patterns.passes.sweep import apply_rules
from relax_patterns.precision.layers import Layer, layers_of
from relax_patterns.precision.spelling import einsum_as_matmul, matrix_last

# The cost model counts the cycles of one CPU core with 16 lanes. Its figures describe the `sparse` schedule
# of the CPU target, and `benchmarks/sparse.py` checks the choices that follow from them.
_LANES, _STRIP = 16, 64
"""The rows of data in a vector, and in the strip of vectors that share each weight."""
_DENSE_PRODUCTS_PER_CYCLE = 2 * _LANES
"""A core has two multipliers, and the dense product keeps both busy."""
_CACHED_BYTES = 1 << 20
_BYTES_PER_CYCLE_IF_CACHED, _BYTES_PER_CYCLE = 48, 22
"""With few rows a dense product waits for its weights, which may fit the second-level cache or not."""
_CYCLES_PER_BLOCK = {1: 1.65, 2: 2.0, 4: 2.7}
"""For each height of a block, what it costs on one vector of rows. Its weights share one load of the data."""
_CYCLES_PER_GROUP = 12
"""Each group's loop has a length of its own, so its last branch is often mispredicted."""
_CYCLES_PER_TRANSPOSED_VECTOR = 7
"""The data and the result are transposed, so that the lanes run along rows."""
_MIN_GAIN = 1.4
"""The gain that a layer needs with its most rows. The margin is an estimate, for other CPUs and for fusions
that the layer forgoes."""
_TYPICAL_ROWS = (1, 4, 17, 64, 1024)
"""With a symbolic number of rows, a layer must not lose at any of these that it may have."""
_LEAST_USEFUL_ZEROS = 0.7
"""The cost model needs about 80% of zeros, so a product with fewer than this is not even respelled."""

_PREPARATION = (
    "CanonicalizeBindings",
    "DecomposeOpsForInference",
    "SimplifyExpr",
    "FoldScaleAxis",
    "AlterOpLayout",
    "FoldConstant",
)
"""These fold batch norms into convolutions and put the channels last, which they cannot do afterwards."""


@dataclass(frozen=True)
class _Blocks:
    """A matrix of (outputs, inputs), cut into blocks of `height` neighbouring outputs of one input."""

    matrix: Array
    height: int

    @property
    def cut(self) -> Array:
        """The matrix as (groups of outputs, inputs, height)."""
        return self.matrix.reshape(-1, self.height, self.matrix.shape[1]).transpose(0, 2, 1)

    def cycles(self, blocks: int, rows: int) -> float:
        """The time of the sparse product, if this many blocks are not zero."""
        outputs, inputs = self.matrix.shape
        for_each_vector = blocks * _CYCLES_PER_BLOCK[self.height]
        for_each_vector += (inputs + outputs) * _CYCLES_PER_TRANSPOSED_VECTOR
        vector_bytes = _LANES * 4
        if inputs * vector_bytes > _CACHED_BYTES:  # the transposed data comes from further away each time
            for_each_vector += (blocks + inputs) * vector_bytes / _BYTES_PER_CYCLE
        for_each_strip = outputs // self.height * _CYCLES_PER_GROUP
        return float(math.ceil(rows / _LANES) * for_each_vector + math.ceil(rows / _STRIP) * for_each_strip)

    def gains(self, row_counts: list[int], in_loop: bool) -> list[float]:
        """How many times as fast as the dense product this is, for each number of rows."""
        blocks, size = int(np.count_nonzero(self.cut.any(axis=2))), self.matrix.size
        fits_bfloat16 = not np.any(self.matrix.view("uint32") & 0xFFFF)  # and would be stored in it
        nbytes = size * (2 if fits_bfloat16 else 4)
        waiting = nbytes / (_BYTES_PER_CYCLE_IF_CACHED if nbytes <= _CACHED_BYTES else _BYTES_PER_CYCLE)
        if in_loop:  # the dense products of all turns may become one, which reads the weights once
            waiting = 0
        return [
            max(size * rows / _DENSE_PRODUCTS_PER_CYCLE, waiting) / self.cycles(blocks, rows)
            for rows in row_counts
        ]

    def product(self, data: ir.Expr) -> ir.Expr:
        """`data` times the matrix, which is stored as block CSR."""
        groups, inputs = np.nonzero(self.cut.any(axis=2))
        starts = np.searchsorted(groups, np.arange(len(self.cut) + 1)).astype("int32")
        indices = inputs.astype("uint16" if self.matrix.shape[1] <= 1 << 16 else "int32")
        constants = map(ir.const, (self.cut[groups, inputs], indices, starts))
        result: ir.Expr = op.nn.sparse_dense(data, *constants)
        return result


def _share_of_zeros(array: Array) -> float:
    return 1 - int(np.count_nonzero(array)) / max(array.size, 1)


def _if_sparse(respelling: Rule, least_zeros: float) -> Rule:
    """A rule that spells a product as `data @ matrix`, for use only where a constant has that many zeros."""

    def replace(match: Match) -> ir.Expr | None:
        first = match.value_of(match.root.args[0])
        operands = first.fields if isinstance(first, ir.Tuple) else match.root.args
        constants = (array_of(match.value_of, operand) for operand in operands)
        is_sparse = any(array is not None and _share_of_zeros(array) >= least_zeros for array in constants)
        return respelling.replace(match) if is_sparse else None

    return Rule(respelling.pattern, replace)


def _matrix_of(layer: Layer) -> Array | None:
    """The weights as (outputs, inputs), if the layer is a plain float32 product with a constant matrix."""
    filters, call = layer.filters, layer.call
    if filters is None or {filters.dtype.name, layer.data.dtype, call.dtype} != {"float32"}:
        return None
    if layer.is_convolution:
        is_padded = np.any(call.attrs.padding)
        changes_layout = call.attrs.out_layout not in (None, call.attrs.data_layout)
        if math.prod(filters.shape[2:]) != 1 or layer.groups != 1 or is_padded or changes_layout:
            return None
    return filters.reshape(filters.shape[:2])


def _row_counts(layer: Layer, outputs: int) -> list[int]:
    """The numbers of rows at which to compare the two products, in rising order."""
    rows = sym.product(layer.call.shape) // outputs
    # A symbol may be 0, but then there is no work. The least that counts is where each symbol is 1.
    least = sym.substitute(rows, dict.fromkeys(sym.free_vars(rows), 1))
    low, high = max(int(least), 1), sym.bounds(rows)[1]
    return [low, *(count for count in _TYPICAL_ROWS if low < count <= high)]


def _bound_in_loops(func: ir.Function) -> set[ir.Var]:
    bodies = (x.regions[0].body for x in ir.post_order(func) if isinstance(x, ir.Loop))
    return {binding.var for body in bodies for seq in ir.sequences(body) for binding in seq.bindings}


def _sparse_call(layer: Layer, call: ir.Call, blocks: _Blocks) -> ir.Expr:
    if not layer.is_convolution:
        return blocks.product(call.args[0])
    layout = call.attrs.data_layout
    space = [layout.index(letter) for letter in "DHW" if letter in layout]
    data, strides = call.args[0], np.broadcast_to(call.attrs.strides, len(space)).tolist()
    if max(strides) > 1:
        data = op.strided_slice(data, space, [0] * len(space), [data.shape[axis] for axis in space], strides)
    order = [*(axis for axis in range(len(layout)) if axis != layer.channel_axis), layer.channel_axis]
    result: ir.Expr = op.permute_dims(
        blocks.product(op.permute_dims(data, order)), np.argsort(order).tolist()
    )
    return result


@module_pass(name="CompressSparseWeights")
class CompressSparseWeights:
    """Turn float32 matmuls and 1x1 convolutions by mostly-zero constants into `nn.sparse_dense`.

    A cost model of the CPU chooses between single weights and blocks, and leaves a layer dense if it would
    lose at any number of rows that the layer may have. With `min_sparsity`, every layer that has at least
    that share of zeros is compressed instead. A zero that is skipped no longer passes on a NaN or an
    infinity.
    """

    def __init__(self, min_sparsity: float | None = None) -> None:
        if min_sparsity is not None and not 0 <= min_sparsity <= 1:
            raise PassError(f"CompressSparseWeights: min_sparsity must be from 0 to 1, not {min_sparsity}")
        self._min_sparsity = min_sparsity

    def _blocks(self, layer: Layer, in_loop: bool) -> _Blocks | None:
        if (matrix := _matrix_of(layer)) is None:
            return None
        rows = _row_counts(layer, len(matrix))
        choices = [_Blocks(matrix, height) for height in _CYCLES_PER_BLOCK if len(matrix) % height == 0]
        rated = ((blocks.gains(rows, in_loop), blocks) for blocks in choices)
        gains, best = max(rated, key=lambda pair: pair[0][-1])
        if self._min_sparsity is None:
            return best if min(gains) >= 1 and gains[-1] >= _MIN_GAIN else None
        return best if _share_of_zeros(matrix) >= self._min_sparsity else None

    def _chosen(self, mod: ir.IRModule) -> dict[str, tuple[ir.Function, dict[Layer, _Blocks]]]:
        """The functions that have layers to compress, with their products as matmuls, and those layers."""
        found, least_zeros = {}, _LEAST_USEFUL_ZEROS if self._min_sparsity is None else self._min_sparsity
        respellings = [_if_sparse(each, least_zeros) for each in (einsum_as_matmul, matrix_last)]
        for name, func in mod.functions.items():
            if isinstance(func, ir.Function) and not {"Primitive", "Codegen"} & set(func.attrs):
                func = apply_rules(func, [decompose.linear_as_matmul, *respellings])
                repeated = _bound_in_loops(func)
                judged = {layer: self._blocks(layer, layer.var in repeated) for layer in layers_of(func)}
                if layers := {layer: blocks for layer, blocks in judged.items() if blocks}:
                    found[name] = func, layers
        return found

    def transform_module(self, mod: ir.IRModule, ctx: PassContext) -> ir.IRModule:
        chosen = self._chosen(mod)
        if any(layer.is_convolution for _, layers in chosen.values() for layer in layers):
            mod = Sequential(list(_PREPARATION))(mod)
            chosen = self._chosen(mod)
        functions = {name: _rewritten(func, mod, layers) for name, (func, layers) in chosen.items()}
        return mod.with_functions({**mod.functions, **functions})


def _rewritten(func: ir.Function, mod: ir.IRModule, layers: dict[Layer, _Blocks]) -> ir.Function:
    by_var = {layer.var: layer for layer in layers}

    def visit(emitter: ir.Emitter, binding: ir.Binding) -> ir.Expr | None:
        if binding.var not in by_var or not isinstance(binding.value, ir.Call):
            return None
        layer, call = by_var[binding.var], binding.value
        # The sparse product does not know how many inputs the matrix had.
        channels = call.args[0].shape[layer.channel_axis]
        if isinstance(fits := sym.simplify(sym.equal(channels, layer.channels)), sym.Cond):
            emitter.emit(op.check_sizes(fits, f"{layer.names[0]} needs {layer.channels} input channels"))
        return _sparse_call(layer, call, layers[layer])

    return ir.remove_unused(ir.rewrite_bindings(func, visit, ir.Emitter(mod)))
