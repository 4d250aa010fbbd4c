"""Calls that skip the interpreter: those of a routine that checks its arguments and runs one segment.

Most models are such a routine, and so is the step of a language model. Whatever is unusual or wrong about a
call is left to the interpreter, which converts the arguments or words the error.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from relax import dtypes, host, ir, sym
from relax.runtime import Tensor
from relax.te import Array
from relax_target_cuda.runtime.tensor import DeviceTensor

if TYPE_CHECKING:
    from relax_target_cuda.runtime.runner import CUDARunner

_SHAPE_AND_TYPE = operator.attrgetter("shape", "dtype")


def _whole(operand: host.Operand) -> host.Operand:
    """The tensor that `operand` is, or only gives another shape."""
    is_reshape = isinstance(operand, host.View) and sym.same(operand.offset, 0)
    return _whole(operand.source) if isinstance(operand, host.View) and is_reshape else operand


def _is_plain(ty: ir.Type) -> bool:
    """Whether a parameter is a tensor of a known type and shape, or an integer that names a size."""
    if isinstance(ty, ir.TensorType):
        return ty.dtype is not None and ty.known is not None
    return isinstance(ty, ir.PrimType) and ty.dtype == "int64" and isinstance(ty.value, sym.Var)


class DirectCall:
    """A `Compiled` routine. Many threads may call it at once."""

    @staticmethod
    def of(routine: host.Routine, runner: CUDARunner) -> DirectCall | None:
        """None unless the routine only checks its arguments, runs a segment, and returns its outputs."""
        match [instruction for instruction in routine.code if not isinstance(instruction, host.Release)]:
            case [host.Match() as check, host.Run() as run, host.Return(result)]:
                params = tuple(map(host.Reg, range(routine.arity)))
                fields = result.fields if isinstance(result, host.Pack) else (result,)
                sources = list(map(_whole, fields))
                sizes = [ty.value for ty in check.types if isinstance(ty, ir.PrimType)]
                shapes = [ty for ty in check.types if isinstance(ty, ir.TensorType)]
                checks_all = routine.arity == len(routine.params) and check.sources == params
                # A size that two arguments give would have to be compared.
                sizes_are_new = len(set(sizes) - set(ir.TupleType(shapes).symbols)) == len(sizes)
                reads_params = all(_whole(arg) in params for arg in run.args)
                # A result that is an argument, or that is returned twice, would have to be copied.
                results_are_new = len(set(sources) & set(map(host.Reg, run.targets))) == len(sources)
                are_plain = all(map(_is_plain, check.types))
                if checks_all and are_plain and sizes_are_new and reads_params and results_are_new:
                    return DirectCall(routine, check, run, result, runner)
        return None

    def __init__(
        self,
        routine: host.Routine,
        check: host.Match,
        run: host.Run,
        result: host.Operand,
        runner: CUDARunner,
    ) -> None:
        self._runner, self._segment, self._arity = runner, run.segment, routine.arity

        # Which arguments are tensors, and which are sizes. All later positions count among the tensors.
        types = {i: ty for i, ty in enumerate(check.types) if isinstance(ty, ir.TensorType)}
        sizes = {i: ty.value for i, ty in enumerate(check.types) if isinstance(ty, ir.PrimType)}
        self._tensors, self._sizes = list(types), list(sizes)
        self._written = [self._tensors.index(position) for position in routine.written]
        self._inputs = [self._tensors.index(host.registers_of(arg)[0]) for arg in run.args]

        # With all tensors' shapes laid end to end, each symbol is read from one place. The declared shapes
        # are then worked out from the symbols, and must be the actual ones.
        self._kinds = [(ty.ndim, dtypes.to_numpy(ty.dtype or "")) for ty in types.values()]
        declared = [dim for ty in types.values() for dim in ty.known or ()]
        places = {dim: place for place, dim in enumerate(declared) if isinstance(dim, sym.Var)}
        self._places = list(places.values())
        self._declared = sym.compile_function(list(places), declared)

        # An output that is only reshaped before it is returned is allocated in that shape at once.
        self._is_tuple = isinstance(result, host.Pack)
        outputs = dict(zip(run.targets, (ty.known or () for ty in run.segment.outputs)))
        fields = result.fields if isinstance(result, host.Pack) else (result,)
        self._results = [run.targets.index(host.registers_of(field)[0]) for field in fields]
        outputs |= {host.registers_of(f)[0]: f.shape for f in fields if isinstance(f, host.View)}
        symbols = [*places, *(size for size in sizes.values() if isinstance(size, sym.Var))]
        self._segment_symbols = sym.compile_function(symbols, run.segment.symbols)
        self._shapes: list[Callable[..., tuple[int, ...]]] = [
            sym.compile_function(symbols, shape) for shape in outputs.values()
        ]
        self._matched: tuple[Any, list[int]] = None, []
        """The shapes and types of the last call that matched, and its symbols, for the next to reuse."""
        self._apart: Any = None
        """The addresses, shapes and types of the last call whose tensors did not overlap."""

    def _symbols(self, signature: list[Any]) -> list[int] | None:
        """The values that tensors of these shapes and types give to symbols, if they are as declared."""
        known, symbols = self._matched
        if signature == known:
            return symbols
        if [(len(shape), dtype) for shape, dtype in signature] != self._kinds:
            return None
        actual = tuple([size for shape, _ in signature for size in shape])
        symbols = [actual[place] for place in self._places]
        if self._declared(*symbols) != actual:
            return None
        self._matched = signature, symbols
        return symbols

    def _may_write(self, tensors: Sequence[Any], signature: list[Any]) -> bool:
        """Whether the tensors that the routine overwrites are on the device, and overlap no other."""
        addresses = [tensor.data.ptr if type(tensor) is DeviceTensor else None for tensor in tensors]
        if (addresses, signature) != self._apart:
            spans = sorted((at, at + t.nbytes) for at, t in zip(addresses, tensors) if at is not None)
            overlap = any(end > start for (_, end), (start, _) in itertools.pairwise(spans))
            if overlap or any(addresses[position] is None for position in self._written):
                return False
            self._apart = addresses, signature
        return True

    def __call__(self, stop: Array, given: tuple[Any, ...], converted: tuple[Any, ...]) -> Any:
        """The result, or `NotImplemented` to leave this call to the interpreter."""
        args, runner = given + converted, self._runner
        if len(args) != self._arity or stop[0]:
            return NotImplemented
        sizes = [args[position] for position in self._sizes]
        if not all(type(size) is int and size >= 0 for size in sizes):
            return NotImplemented
        tensors, driver = [args[position] for position in self._tensors], runner.driver
        # A caller whose tensors are all on the device expects to go on while the GPU works. So a failed check
        # is raised only later. That cannot be done if an input is overwritten, for no result guards that one.
        may_defer = bool(given) and not self._written
        for position, tensor in enumerate(tensors):
            if type(tensor) is DeviceTensor and tensor.driver is driver and tensor.outcome is None:
                continue
            if type(tensor) is np.ndarray:
                may_defer = False
                continue
            adopted = runner.adopt(tensor.data if type(tensor) is Tensor else tensor)
            if adopted is None or (position in self._written and not runner.is_own_memory(tensor, adopted)):
                return NotImplemented
            tensors[position] = adopted
        signature = list(map(_SHAPE_AND_TYPE, tensors))
        symbols = self._symbols(signature)
        if symbols is None or (self._written and not self._may_write(tensors, signature)):
            return NotImplemented
        symbols = symbols + sizes
        outputs = runner.launch(
            self._segment,
            [tensors[position] for position in self._inputs],
            self._segment_symbols(*symbols),
            [shape(*symbols) for shape in self._shapes],
            may_defer,
        )
        if outputs is None:
            return NotImplemented
        return tuple([outputs[i] for i in self._results]) if self._is_tuple else outputs[self._results[0]]
