"""Whether two traces of a model do the same where some sizes are 1.

Many branches on a size of 1 only save work, as when a tensor is expanded unless it already has its size. One
trace then serves both sides, and the model is compiled once.
"""

from collections.abc import Hashable, Mapping, Sequence
from operator import attrgetter, getitem
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from relax_frontend_torch.aliases import copying_sizes
from relax_frontend_torch.registry import arguments, name_of
from relax_frontend_torch.tensors import to_array

_WRAPPERS = ("higher_order.wrap_with_set_grad_enabled", "higher_order.wrap_with_autocast")
_NO_OP_AT_SAME_SHAPE = tuple(
    f"aten.{name}" for name in ("view", "reshape", "expand", "slice.Tensor", "alias", "contiguous")
)


class _Steps:
    """A program in a normal form, as `steps`, for the case that the sizes at `ones` are 1.

    Symbols are named after their first place, values by the number of their step, and calls that do nothing
    are left out. So two traces that do the same have equal steps.
    """

    def __init__(self, program: ExportedProgram, ones: frozenset[tuple[int, int]]) -> None:
        self.steps: list[Any] = []
        specs = list(zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs))
        given = [node.meta.get("val") for node, spec in specs if spec.kind == InputKind.USER_INPUT]
        self.symbols: dict[Any, Any] = {}
        for position, tensor in enumerate(value for value in given if isinstance(value, torch.Tensor)):
            for axis, size in enumerate(tensor.shape):
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                    symbol = sympy.Symbol(f"size_{position}_{axis}", integer=True, positive=True)
                    is_one = (position, axis) in ones
                    self.symbols.setdefault(size.node.expr, sympy.S.One if is_one else symbol)
        inputs = [self._input(program, spec) for _, spec in specs]
        self.steps.append(self._run(program.graph_module, inputs))

    @staticmethod
    def _input(program: ExportedProgram, spec: Any) -> Hashable:
        """What identifies an input. A literal's name differs between traces, so there it is the values."""
        if spec.kind != InputKind.CONSTANT_TENSOR:
            return spec.kind, spec.target or spec.arg.name
        values = to_array(program.constants[spec.target])
        return values.dtype, values.shape, values.tobytes()

    def _number(self, value: Any) -> Any:
        if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            return value
        return sympy.sympify(value.node.expr.xreplace(self.symbols))

    def _shape(self, node: Any) -> list[Any]:
        return list(map(self._number, node.meta["val"].shape))

    def _run(self, module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs))
        for node in module.graph.nodes:
            if isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool):
                values[node] = self._number(node.meta["val"])
            elif node.op == "get_attr":
                values[node] = attrgetter(node.target)(module)
            elif node.op == "call_function":
                values[node] = self._call(node, torch.fx.map_arg(arguments(node), values.__getitem__))
        return torch.fx.map_arg(module.graph.output_node().args[0], values.__getitem__)

    def _call(self, node: torch.fx.Node, named: Mapping[str, Any]) -> Any:
        name, given = name_of(node.target), list(named.values())
        if name in _WRAPPERS:
            body = next(i for i, value in enumerate(given) if isinstance(value, torch.fx.GraphModule))
            self.steps.append((name, given[:body]))
            return list(self._run(given[body], given[body + 1 :]))
        if node.target is getitem and isinstance(given[0], list):
            return given[0][given[1]]
        always_holds = name == "aten._assert_scalar" and given[0] == sympy.true
        if always_holds or name == "aten._assert_tensor_metadata":
            return None
        if name in _NO_OP_AT_SAME_SHAPE and self._shape(node) == self._shape(node.args[0]):
            return given[0]
        if name == "aten.scaled_dot_product_attention" and self._shape(node.args[1])[-2] == 1:
            named = {**named, "is_causal": False}  # no query comes before the only key
        shape = self._shape(node) if isinstance(node.meta.get("val"), torch.Tensor) else None
        self.steps.append((name, dict(named), shape))
        return "step", len(self.steps)


def do_the_same(general: ExportedProgram, small: ExportedProgram, ones: frozenset[tuple[int, int]]) -> bool:
    """Whether `general` provably does what `small` does, which was traced with sizes of 1 at `ones`."""
    if any(copying_sizes(general)):  # the same steps would write into other tensors
        return False
    return _Steps(general, ones).steps == _Steps(small, ones).steps
