"""From a lowered module to an executable: graph functions become routines, and kernels go to the backend."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

from relax import ir, sym, te
from relax.errors import CompileError, DTypeError, IRError, RelaxError
from relax.ir.expr import as_seq
from relax.ir.infer import call_result
from relax.ir.types import bound_symbols, paired_dims
from relax.lowering.inplace import lower_inplace_calls
from relax.lowering.stage_kinds import is_reshape
from relax.lowering.tracing import is_concrete, kernel_of, kernel_operands, kernel_scalars, shape_of_type
from relax.op.core import CALL_TIR, CHECK_SIZES, SHAPE_OF, checked_condition, fields_of
from relax.op.definition import Operator
from relax.op.external import INVOKE_CLOSURE, INVOKE_PURE_CLOSURE
from relax.profiling.work import work_of
from relax.runtime import program as vm
from relax.runtime.background import quick_switches
from relax.runtime.builtins import BUILTINS
from relax.runtime.executable import Executable
from relax.runtime.memory import WeightStore, array_identity
from relax.runtime.segments import Buffer, OpenSegment, Storage
from relax.runtime.target import AddKernel, Target
from relax.sym import Dim
from relax.te.evaluate import Array


@dataclass(frozen=True)
class _Stored:
    """A kernel's output, seen under `shape`."""

    storage: Storage
    shape: tuple[Dim, ...]


_Value: TypeAlias = "vm.Operand | _Stored | ir.Constant | tuple[_Value, ...]"
"""What is known of a variable. Tuples, views and constants cost an instruction only if the VM needs them."""


class _Module:
    def __init__(self, mod: ir.IRModule, target: Target, add_kernel: AddKernel | None) -> None:
        self.mod, self.weights = mod, WeightStore()
        self.backend = target.backend(target, self.weights)
        self.add_kernel = partial(add_kernel, self.backend) if add_kernel else self.backend.add_kernel
        self.routines: dict[str, vm.Routine] = {}
        self.constants: list[Array] = []
        self._numbers: dict[object, tuple[int, Array]] = {}
        self._bare: dict[te.PrimFunc, tuple[te.PrimFunc, list[sym.Var]]] = {}
        self._distinct: dict[str, te.PrimFunc] = {}
        self.work = functools.cache(work_of)

    def weight(self, array: Array) -> vm.Weight:
        key = array_identity(array)
        if key not in self._numbers:
            self._numbers[key] = len(self.constants), array
            self.constants.append(self.weights.own(array))
        return vm.Weight(self._numbers[key][0])

    def bare(self, func: te.PrimFunc) -> tuple[te.PrimFunc, list[sym.Var]]:
        """The kernel that stands for all that equal `func` but for guards, and our symbols in its order."""
        if func not in self._bare:
            plain = te.PrimFunc.of(func.inputs, func.outputs)
            self._bare[func] = self._distinct.setdefault(plain.fingerprint, plain), list(plain.symbols)
        return self._bare[func]


class _Function:
    def __init__(self, module: _Module, name: str) -> None:
        self.module, self.name = module, name
        self.code: list[vm.Instruction | OpenSegment] = []
        self.values: dict[ir.Var, _Value] = {}
        self.symbols: set[sym.Var] = set()
        self.closures: dict[ir.Expr | None, ir.Function] = {}
        self.registers = 0

    def register(self) -> int:
        self.registers += 1
        return self.registers - 1

    def assemble(self, func: ir.Function, captured: list[ir.Var], public: bool = False) -> vm.Routine:
        for var in (*func.params, *captured):
            self.values[var] = vm.Reg(self.register())
        types = [param.ty or ir.ObjectType() for param in func.params]
        names = tuple(param.name_hint for param in func.params)
        sources = [self.operand(param) for param in func.params]
        self.match(sources, types, [f"input '{name}'" for name in names])
        declared = func.ret_ty or ir.ObjectType()
        exact = func.body.ty is None or _implies(func.body.ty, declared)
        result = self.seq(func.seq, tail=exact)
        if result is not None:
            if not exact:
                self.match([result], [declared], [f"the result of '{self.name}'"])
            self.code.append(vm.Return(result))
        code = [part.finish() if isinstance(part, OpenSegment) else part for part in self.code]
        return vm.Routine(
            names, tuple(types), declared, self.registers, _with_releases(code), public, func.attrs
        )

    def match(self, sources: list[vm.Operand], types: list[ir.Type], labels: list[str]) -> None:
        binds = [var for var in bound_symbols(*types) if var not in self.symbols]
        self.symbols.update(binds)
        for ty, label in zip(types, labels):
            if unbound := ty.symbols - self.symbols:
                names = ", ".join(sorted(var.name for var in unbound))
                raise IRError(f"in '{self.name}', {label} is {ty}, but no dimension gives {names} a value")
        self.code.append(vm.Match(tuple(sources), tuple(types), tuple(labels), tuple(binds)))

    def seq(self, seq: ir.SeqExpr, tail: bool) -> vm.Operand | None:
        """Assemble the bindings and return the result, or None if every path has already returned it."""
        bindings, result = seq.bindings, seq.body
        while bindings and bindings[-1].var is result and isinstance(bindings[-1], ir.VarBinding):
            result = bindings.pop().value
            if not isinstance(result, ir.Var):
                break
        for binding in bindings:
            self.values[binding.var] = self.binding(binding)
        if tail and isinstance(result, ir.If):
            self.branch(result, tail=True)
            return None
        if (
            tail
            and isinstance(result, ir.Call)
            and not isinstance(result.op, ir.Op)
            and self.is_certain(result)
        ):
            args = tuple(map(self.operand, result.args))
            self.code.append(vm.Invoke(self.register(), self.operand(result.op), args, tail=True))
            return None
        if result is not seq.body:
            last = seq.bindings[len(bindings)]
            return self.materialized(self.binding(last))
        return self.operand(result)

    def binding(self, binding: ir.Binding) -> _Value:
        value = binding.value
        if isinstance(binding, ir.MatchCast):
            if value.ty is None or not _implies(value.ty, binding.ty):
                self.cast(value, binding.ty, binding.var.origin[0] if binding.var.origin else str(value))
            return self.value(value)
        if isinstance(value, ir.If):
            return self.branch(value, tail=False)
        if isinstance(value, ir.Call):
            return self.call(value, binding.var)
        if isinstance(value, ir.Function):
            return self.closure(value, binding.var)
        return self.value(value)

    def cast(self, value: ir.Expr, ty: ir.Type, label: str) -> None:
        sized = (
            is_concrete(value.ty)
            and isinstance(ty, ir.TensorType | ir.ShapeType)
            and ty.symbols <= self.symbols
        )
        pairs = paired_dims(value.ty, ty) if value.ty and sized else None
        if pairs is None:
            # Naming a formula of known symbols needs no kernel's result, so it goes before the open run.
            passed = (
                isinstance(value, ir.ShapeExpr | ir.PrimValue)
                and self.code
                and isinstance(self.code[-1], OpenSegment)
            )
            resumed = [self.code.pop()] if passed else []
            self.match([self.operand(value)], [ty], [f"'{label}'"])
            self.code += resumed
        else:  # only sizes that have values are compared, which needs no break in the run of kernels
            cond = sym.all_of(sym.equal(a, b) for a, b in pairs if a is not None and b is not None)
            self.guard(cond, f"'{label}' must be {ty}, but is {value.ty}")

    def guard(self, cond: sym.Truth, message: str) -> None:
        if (cond := sym.simplify(cond)) is not True:
            cond = cond if isinstance(cond, sym.Cond) else sym.Cond("<", 0, 0)
            self.segment().guards.setdefault(cond, te.Guard(cond, message))

    def value(self, expr: ir.Expr) -> _Value:
        match expr:
            case ir.Var():
                return self.values[expr]
            case ir.Constant():
                return expr
            case ir.Tuple():
                return tuple(map(self.value, expr.fields))
            case ir.ShapeExpr():
                return vm.Dims(expr.values)
            case ir.PrimValue() | ir.StringImm():
                return vm.Literal(expr.value)
            case ir.ExternFunc():
                return vm.FunctionRef(expr.global_symbol, extern=True)
            case ir.GlobalVar():
                func = self.module.mod[expr]
                if isinstance(func, te.PrimFunc):
                    raise IRError(f"the kernel '{expr}' can only be called through call_tir")
                return self.value(func) if isinstance(func, ir.ExternFunc) else vm.FunctionRef(expr.name_hint)
            case ir.TupleGetItem():
                whole = self.value(expr.tuple_value)
                if isinstance(whole, tuple):
                    return whole[expr.index]
                if isinstance(whole, vm.Dims):
                    return vm.Literal(whole.values[expr.index])
                self.code.append(vm.Item(target := self.register(), self.materialized(whole), expr.index))
                return vm.Reg(target)
            case ir.Function():
                return self.closure(expr, None)
        raise CompileError(f"{expr} cannot be used as a value")

    def operand(self, expr: ir.Expr) -> vm.Operand:
        return self.materialized(self.value(expr))

    def materialized(self, value: _Value) -> vm.Operand:
        if isinstance(value, tuple):
            return vm.Pack(tuple(map(self.materialized, value)))
        if isinstance(value, ir.Constant):
            return self.module.weight(value.data)
        if not isinstance(value, _Stored):
            return value
        storage = value.storage
        if storage.register is None:
            storage.register = self.register()
            if storage.ty.symbols >= sym.free_vars(*value.shape):
                storage.ty = ir.TensorType(value.shape, storage.ty.dtype)
        return (
            vm.Reg(storage.register)
            if storage.ty.dims == value.shape
            else vm.View(vm.Reg(storage.register), value.shape)
        )

    def branch(self, expr: ir.If, tail: bool) -> vm.Reg:
        cond, target = self.operand(expr.cond), self.register()
        jumps = []
        for body in (expr.true_branch, expr.false_branch):
            jumps.append(len(self.code))
            self.code.append(vm.Jump(0))
            outer = set(self.symbols)
            result = self.seq(as_seq(body), tail)
            self.symbols = outer
            if result is not None:
                self.code.append(vm.Return(result) if tail else vm.Move(target, result))
        self.code[jumps[0]] = vm.Jump(jumps[1] + 1, cond)
        self.code[jumps[1]] = vm.Jump(len(self.code))
        return vm.Reg(target)

    def closure(self, func: ir.Function, itself: ir.Var | None) -> vm.Reg:
        captured = [var for var in ir.free_vars(func) if var is not itself]
        name = f"{self.name}.closure{self.registers}"
        target = self.register()
        inner = _Function(self.module, name)
        self.closures[itself] = func
        inner.closures = self.closures
        inner.symbols = self.symbols & (
            ir.used_symbols(func) | set(bound_symbols(*(p.ty for p in func.params)))
        )
        symbols = tuple(sorted(inner.symbols, key=lambda var: var.key))
        self.module.routines[name] = inner.assemble(func, [*captured, itself or ir.Var("itself")])
        self.code.append(vm.Close(target, name, tuple(map(self.operand, captured)), symbols))
        return vm.Reg(target)

    def call(self, call: ir.Call, var: ir.Var) -> _Value:
        if call.op is CALL_TIR:
            try:
                return self.kernel(call, var)
            except RelaxError as error:
                raise type(error)(f"{_label(call, var)}: {error}") from error
        if isinstance(call.op, Operator):
            raise CompileError(f"the operator {call.op} was not lowered; the pipeline needs LegalizeOps")
        if call.op is CHECK_SIZES:
            self.guard(checked_condition(call), call.attrs.message)
            return ()
        if call.op is SHAPE_OF and isinstance(call.ty, ir.ShapeType) and call.ty.known is not None:
            return vm.Dims(call.ty.known)
        args, target, ty = tuple(map(self.operand, call.args)), self.register(), call.ty or ir.ObjectType()
        if call.op in (INVOKE_CLOSURE, INVOKE_PURE_CLOSURE):
            self.code.append(vm.Invoke(target, args[0], tuple(map(self.operand, call.args[1]))))
        elif isinstance(call.op, ir.Op):
            if call.op.name not in BUILTINS:
                raise CompileError(f"the VM cannot carry out the operator {call.op}")
            self.code.append(vm.Builtin(target, call.op.name, args, call.attrs, ty))
        elif isinstance(callee := self.operand(call.op), vm.FunctionRef) and callee.extern:
            self.code.append(vm.Builtin(target, "call_packed", (callee, *args), call.attrs, ty))
        else:
            self.code.append(vm.Invoke(target, callee, args))
        if not self.is_certain(call):  # kernels will rely on the type
            self.match(
                [vm.Reg(target)],
                [ty],
                [f"the result of {call.args[0] if isinstance(call.op, ir.Op) and call.args else call.op}"],
            )
        return vm.Reg(target)

    def is_certain(self, call: ir.Call) -> bool:
        """Whether the type of a call's result rests on more than the programmer's word."""
        if call.ty_args or isinstance(call.op, ir.Op) or call.ty in (None, ir.ObjectType()):
            return not call.ty_args
        func = self.module.mod[call.op] if isinstance(call.op, ir.GlobalVar) else self.closures.get(call.op)
        if not isinstance(func, ir.Function) or not isinstance(func.ty, ir.FuncType):
            return False
        result = call_result(func.ty, [arg.ty or ir.ObjectType() for arg in call.args], str(call.op))
        return _implies(result, call.ty or result)

    def segment(self) -> OpenSegment:
        if not self.code or not isinstance(segment := self.code[-1], OpenSegment):
            self.code.append(segment := OpenSegment())
        return segment

    def kernel(self, call: ir.Call, var: ir.Var) -> _Value:
        func, args = kernel_of(call, self.module.mod.functions), kernel_operands(call)
        types = [ty for ty in fields_of(call.ty_args[0]) if isinstance(ty, ir.TensorType)]
        given = [*(arg.ty for arg in args), *types]
        shapes = list(map(shape_of_type, given))
        with te.tracing() as guards:
            values = func.bind(shapes, kernel_scalars(call))
        for tensor, ty in zip((*func.inputs, *func.outputs), given):
            if tensor.dtype != getattr(ty, "dtype", "int64"):
                raise DTypeError(f"the kernel's {tensor.name} is {tensor.dtype}, but is given {ty}")
        if unbound := sym.free_vars(*values.values()) - self.symbols:
            raise IRError(f"no dimension gives {', '.join(sorted(v.name for v in unbound))} a value")
        sources = list(map(self.value, args))
        segment = self.segment()
        for guard in guards:
            self.guard(guard.cond, f"{_label(call, var)}: {guard.message}")
        results: list[_Value]
        if len(call.args) > 3:  # from lower_inplace_calls: the tensor that the kernel writes into
            results = [self.value(call.args[3])]
            self.step(segment, str(call.args[0]), var.origin, func, values, [*sources, *results], shapes)
        elif is_reshape(func) and isinstance(args[0].ty, ir.TensorType) and not call.attrs.get("copies"):
            source = sources[0]
            results = [
                _Stored(source.storage, shapes[1])
                if isinstance(source, _Stored)
                else vm.View(self.materialized(source), shapes[1])
            ]
        else:
            slots = call.attrs.get("slots") or [-1] * len(types)
            outputs = [
                _Stored(segment.new_storage(ty, slot), shape_of_type(ty)) for ty, slot in zip(types, slots)
            ]
            if not all(sym.same(sym.product(output.shape), 0) for output in outputs):
                self.step(segment, str(call.args[0]), var.origin, func, values, [*sources, *outputs], shapes)
            results = list(outputs)
        return tuple(results) if isinstance(call.ty, ir.TupleType) else results[0]

    def step(
        self,
        segment: OpenSegment,
        name: str,
        origin: tuple[str, ...],
        func: te.PrimFunc,
        values: dict[sym.Var, Dim],
        tensors: list[_Value],
        shapes: list[tuple[Dim, ...]],
    ) -> None:
        bare, symbols = self.module.bare(func)
        renamed = {theirs: values[ours] for theirs, ours in zip(bare.symbols, symbols)}
        constants = {
            index: value.data for index, value in enumerate(tensors) if isinstance(value, ir.Constant)
        }
        launch = self.module.add_kernel(name, bare, constants)
        declared = (*func.inputs, *func.outputs)
        buffers = []
        for choice in (*launch.inputs, *range(len(func.inputs), len(declared))):
            if not isinstance(choice, int):
                buffers.append(Buffer(self.module.weight(choice), choice.shape, choice.dtype.name))
                continue
            value = tensors[choice]
            inside = isinstance(value, _Stored) and value.storage.owner is segment
            source = value.storage if inside and isinstance(value, _Stored) else self.materialized(value)
            while isinstance(source, vm.View):  # only the memory matters, and the guards come first
                source = source.source
            buffers.append(Buffer(source, shapes[choice], declared[choice].dtype))
        buffers += [Buffer(None, (sym.substitute(size, renamed),), "uint8") for size in launch.workspace]
        scalars = tuple(sym.substitute(dim, renamed) for dim in launch.scalars)
        work = self.module.work(bare).substitute(renamed)
        step = vm.Step(name, launch.kernel, (), len(launch.inputs), len(func.outputs), scalars, origin, *work)
        segment.add(step, buffers)


def _label(call: ir.Call, var: ir.Var) -> str:
    return vm.kernel_label(str(call.args[0]), var.origin)


def _implies(actual: ir.Type, declared: ir.Type) -> bool:
    return ir.types.covers(declared, actual)


def _with_releases(code: list[vm.Instruction]) -> tuple[vm.Instruction, ...]:
    """Free each register after its last use. Jumps only go forward, so that is the last in the text."""
    last = {
        r: pc
        for pc, part in enumerate(code)
        for operand in vm.operands_of(part)
        for r in vm.registers_of(operand)
    }
    dying: dict[int, list[int]] = {}
    for register, pc in last.items():
        if (
            isinstance(code[pc], vm.Run | vm.Invoke | vm.Builtin)
            and pc + 1 < len(code)
            and not isinstance(code[pc + 1], vm.Return)
        ):
            dying.setdefault(pc, []).append(register)
    result: list[vm.Instruction] = []
    moved = []
    for pc, part in enumerate(code):
        moved.append(len(result))
        result += [part, vm.Release(tuple(dying[pc]))] if pc in dying else [part]
    moved.append(len(result))
    return tuple(replace(part, to=moved[part.to]) if isinstance(part, vm.Jump) else part for part in result)


def assemble(mod: ir.IRModule, target: Target, add_kernel: AddKernel | None = None) -> Executable:
    mod = lower_inplace_calls(mod, target.backend.writes_in_place, target.name)
    module, public = _Module(mod, target, add_kernel), set(mod.entry_points())
    with quick_switches(), module.weights.filling():
        for name, func in ir.remove_unused_functions(mod).functions.items():
            if isinstance(func, ir.Function):
                module.routines[name] = _Function(module, name).assemble(func, [], name in public)
        return Executable(str(target), module.routines, module.constants, module.backend.finish())
