"""The walk over a program, which gives each operation to its converter, and the helpers that those share."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from relax import dtypes, ir, op, sym, te, tir
from relax.errors import RelaxError, ShapeError
from relax.frontend import note_source_node
from relax.sym import Dim
from relax_frontend_jax.program import Block, Node, Value
from relax_frontend_jax.sizes import Sizes, assumptions, folded
from relax_frontend_jax.tensors import Tensor, same_shape

Imported: TypeAlias = Tensor | Sizes
"""What stands for a value of the program while it is imported."""
Converter: TypeAlias = Callable[..., Any]
"""Takes the importer, the node and its operands, and gives an expression or an `Imported`.

For several results it gives a list of those, or an expression that is a tuple.
"""

CONVERTERS: dict[str, Converter] = {}


def converts(*names: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(names, converter))
        return converter

    return register


class Importer:
    """Emits into `builder`. `values` has what stands for each value of the blocks that are being walked."""

    def __init__(self) -> None:
        self.builder = ir.BlockBuilder()
        self.values: ChainMap[Value, Imported] = ChainMap()

    def run(self, block: Block, arguments: Sequence[Imported]) -> list[Imported]:
        """Emit a block's operations, and give its results."""
        self.values = self.values.new_child(dict(zip(block.arguments, arguments)))
        outer = self.builder.origin
        try:
            for node in block.nodes:
                self.values.update(zip(node.results, self._convert(node)))
            return [self.values[result] for result in block.results]
        finally:
            self.values, self.builder.origin = self.values.parents, outer

    def _convert(self, node: Node) -> list[Imported]:
        operands = [self.values[operand] for operand in node.operands]
        if (sizes := folded(node, operands)) is not None:  # arithmetic on shapes needs no operator
            for cond, problem in assumptions(node, operands):
                self.require(cond, f"{node.name} at {node.line}: {problem}")
            return [sizes]
        self.builder.origin = (node.label,)
        try:
            found = CONVERTERS[node.name](self, node, *operands)
            several = found if len(node.results) != 1 or isinstance(found, list) else [found]
            results = [self._declared(result, value) for result, value in zip(several, node.results)]
        except RelaxError as error:
            if node.regions:  # the message already names the node inside the region
                raise
            raise type(error)(f"{node.name} at {node.line}: {error}") from None
        exprs = [result.expr for result in results if isinstance(result, Tensor)]
        note_source_node(node.label, node.name, node.operands, node.results, exprs or results)
        return results

    def _declared(self, result: Imported | ir.Expr, value: Value) -> Imported:
        """A converter's result, bound to a variable, with the sizes that the program declares."""
        if isinstance(result, Sizes):
            return result
        if isinstance(result, Tensor):
            result = Tensor(self.builder.operand(result.expr), result.shape, result.dropped)
        else:
            result = self.wrapped(result)
        declared = [own if size is None else size for own, size in zip(result.shape, value.dims)]
        return self.with_shape(result, declared)

    def wrapped(self, expr: ir.Expr) -> Tensor:
        """`expr` bound to a variable, with a new symbol for each size that its type leaves open."""
        bound = self.builder.operand(expr)
        assert isinstance(bound.ty, ir.TensorType) and bound.ty.dims is not None
        if bound.ty.known is None:
            dims = [self._symbol() if size is None else size for size in bound.ty.dims]
            bound = self.builder.match_cast(bound, ir.TensorType(dims, bound.dtype))
        return Tensor(bound, tuple(bound.shape))

    def _symbol(self) -> sym.Var:
        return sym.Var(self.builder.get_unique_name("size"))

    def with_shape(self, value: Imported, shape: Sequence[Dim]) -> Tensor:
        """`value` with `shape`, which StableHLO requires to equal its own. Each call checks what is open."""
        tensor = self.tensor(value)
        if same_shape(tensor.shape, shape):
            return tensor
        for own, other in zip(tensor.shape, shape):
            self.require(sym.equal(own, other), f"the sizes {own} and {other} must be equal")
        return self.wrapped(op.reshape(tensor.whole, tuple(shape)))

    def of_one_shape(self, values: Sequence[Imported]) -> list[ir.Expr]:
        """The expressions of operands that StableHLO requires to have the same shape."""
        return [self.whole(self.with_shape(value, values[0].shape)) for value in values]

    def require(self, cond: sym.Truth, message: str) -> None:
        """Prove a condition on sizes now, or else check it in each call."""
        if (cond := sym.simplify(cond)) is False:
            raise ShapeError(message)
        if cond is not True:
            self.builder.emit(op.check_sizes(cond, message))

    def tensor(self, value: Imported) -> Tensor:
        """`value` as a tensor. Sizes become a constant, or a small kernel if they hold symbols."""
        if isinstance(value, Tensor):
            return value
        items = list(value.items.flat)
        if all(isinstance(item, int) for item in items):
            array = np.array(items, dtypes.to_numpy(value.dtype)).reshape(value.shape)
            return Tensor(ir.const(array), value.shape)

        def sizes() -> te.Tensor:
            parts = [te.scalar(tir.cast(tir.as_expr(item), value.dtype)) for item in items]
            joined: te.Tensor = op.reshape(op.stack(parts), value.shape) if value.shape else parts[0]
            return joined

        return Tensor(self.builder.emit_te(sizes), value.shape)

    def whole(self, value: Imported) -> ir.Expr:
        """`value` as an expression of its full shape, with any broadcast applied."""
        return self.builder.operand(self.tensor(value).whole)

    def dims(self, value: Imported) -> list[Dim]:
        """The elements of a small integer tensor as sizes. One that comes from data gets new symbols."""
        if isinstance(value, Sizes):
            return list(value.items.flat)
        if isinstance(value.expr, ir.Constant) and not value.dropped:
            return list(np.broadcast_to(value.expr.data, tuple(map(int, value.shape))).ravel().tolist())
        symbols = [self._symbol() for _ in range(int(sym.product(value.shape)))]
        vector = op.reshape(self.whole(value).astype("int64"), [len(symbols)])
        self.builder.match_cast(op.tensor_to_shape(vector), ir.ShapeType(symbols))
        return list(symbols)

    def peek(self, value: Value, assumed: Mapping[Value, Imported]) -> Imported | None:
        """Look ahead, without emitting: what `value` will be if some values are as `assumed`.

        It is None unless that follows from arithmetic on sizes alone.
        """
        found: dict[Value, Imported | None] = dict(assumed)

        def visit(value: Value) -> Imported | None:
            if value not in found:
                node = value.source
                if value in self.values or node is None:
                    found[value] = self.values.get(value)
                else:
                    may_be_sizes = len(node.results) == 1 and not dtypes.is_float(node.dtype)
                    found[value] = folded(node, list(map(visit, node.operands))) if may_be_sizes else None
            return found[value]

        return visit(value)
