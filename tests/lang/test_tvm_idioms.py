"""What passes, pipelines and drivers from TVM do, and what TVM's printer writes."""

import functools
import importlib

import ml_dtypes
import numpy as np
import pytest

import relax
from relax import ir, transform
from relax.errors import InputError, IRError, PassError, RelaxError
from relax.script import from_source

X = relax.var("x", ("n", 2))
DATA = np.float32([[1, -2], [3, 4]])


def module():
    bb = relax.BlockBuilder()
    with bb.function("main", [X]):
        with bb.dataflow():
            out = bb.emit_output(relax.nn.relu(X + relax.const([1.0, 1.0])))
        bb.emit_func_output(out)
    return bb.get()


def test_a_mutator_reads_names_shapes_and_constants_as_in_tvm():
    class Subtract(relax.PyExprMutator):
        def visit_call_(self, call):
            call = self.visit_expr_post_order(call)
            if call.op.name != "relax.add" or call.op.name.startswith("relax.nn."):
                return call
            assert call.op.name == "add" and list(call.ty.shape.values) == call.args[0].shape
            assert ir.structural_equal(call.args[1].ty.shape, relax.ShapeExpr([2]))
            return call.args[0] - relax.const(call.args[1].data.numpy() * 2)

    changed = Subtract().visit_expr(module()["main"])
    assert relax.compile(changed, "numpy")(DATA).tolist() == [[0, 0], [1, 2]]
    assert type(relax.const([1.0]).data.sum()) is np.float32


@relax.register_pipeline("as_in_tvm")
def as_in_tvm(targets):
    names = (
        "LegalizeOps AnnotateTIROpPattern FoldConstant FuseOps FuseTIR RewriteDataflowReshape ToNonDataflow"
    )
    names += " RemovePurityChecking CallTIRRewrite StaticPlanBlockMemory LowerAllocTensor KillAfterLastUse"
    names += " LowerRuntimeBuiltin ComputePrimValue VMShapeLower AttachGlobalSymbol"
    passes = {}
    exec("from relax.transform import *", passes)

    @transform.module_pass(opt_level=0)
    def lower(mod, ctx):
        targets.append(relax.Target.current().kind.name)
        return transform.Sequential([passes[name]() for name in names.split()])(mod)

    return lower


def test_pipelines_by_name(target):
    targets, expected = [], [[2, 0], [4, 5]]
    with relax.Target(target):
        exe = relax.build(module(), relax_pipeline=relax.get_pipeline("as_in_tvm", targets=targets))
        assert relax.Model(exe)(DATA).tolist() == expected
        for name in ("zero", "default_build"):
            assert relax.compile(relax.get_pipeline(name)(module()))(DATA).tolist() == expected
    assert targets == [exe.target.split()[0]] == [target] and relax.Target.current() is None
    assert relax.Target({"kind": "llvm", "mattr": ["+a", "-b"]}) == relax.Target("llvm -mattr=+a,-b")
    with pytest.raises(PassError, match=r"no pipeline 'zeor'.*zero"):
        relax.get_pipeline("zeor")


@pytest.mark.parametrize(
    "path",
    [
        *("ir.transform:module_pass", "ir.instrument:pass_instrument", "target:Target", "expr:Call"),
        *("block_builder:BlockBuilder", "dpl.pattern:is_op", "frontend.nn.spec:Int", "frontend.nn.op:relu"),
    ],
)
def test_names_are_in_the_modules_where_tvm_has_them(path):
    module, name = path.split(":")
    found = functools.reduce(getattr, [*module.split("."), name], relax)
    assert getattr(importlib.import_module(f"relax.{module}"), name) is found


def test_debug_mode_and_instruments_print_around_passes(capsys):
    passes = transform.Sequential(["ToNonDataflow", "LambdaLift"])
    with transform.PassContext(debug=True):
        passes(module())
    with transform.PassContext() as context:
        context.override_instruments([transform.PassPrintingInstrument([], ["ToNonDataflow"])])
        passes(module())
    printed = capsys.readouterr().out
    assert printed.count("def main") == 4
    assert [line[2:] for line in printed.splitlines() if line.startswith(("# Before", "# After"))] == [
        *("Before ToNonDataflow", "After ToNonDataflow", "Before LambdaLift", "After LambdaLift: no change"),
        "After ToNonDataflow",
    ]


def test_the_class_of_the_timer_renders_the_current_context():
    with transform.PassContext(instruments=[transform.PassTimingInstrument()]):
        transform.FoldConstant()(module())
        assert transform.PassTimingInstrument.render().startswith("FoldConstant")


def test_the_vm_keeps_and_repeats_calls():
    vm, calls = relax.VirtualMachine(relax.build(module(), "numpy").mod, relax.device("cpu")), []
    with pytest.raises(InputError, match="set_input first"):
        vm.invoke_stateful("main")
    vm.set_input("main", x=DATA)
    vm.invoke_stateful("main")
    vm.save_function("main", "again", DATA)
    assert vm.get_outputs("main").numpy().tolist() == vm["again"]().numpy().tolist() == [[2, 0], [4, 5]]
    vm.set_instrument(lambda func, name, before, *rest: calls.append(before))
    timing = vm.time_evaluator("main", relax.cpu(), number=3, repeat=2)(DATA)
    assert sum(calls) == 1 + 3 * 2 and len(timing.results) == 2 and timing.min <= timing.mean <= timing.max


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("VDevice", "one device"),
        ("op.to_vdevice", "one device"),
        ("script.ir.module_global_infos", "one device"),
        ("script.relax.call_builtin_with_ctx", "register_func"),
        ("tir.call_extern", "register_func"),
        ("transform.LiftTransformParams", "BindParams"),
        ("te.comm_reducer", "te.sum"),
    ],
)
def test_what_is_left_out_says_what_to_write(path, advice):
    stand_in = functools.reduce(getattr, path.split("."), relax)
    with pytest.raises(RelaxError, match=advice):
        stand_in(X)
    with pytest.raises(RelaxError, match=advice):
        stand_in.member  # noqa: B018


PRINTED = """
from typing import TypeVar
from tvm.script import ir as I
from tvm.script import tirx as T

n = TypeVar("n")
offset = TypeVar("offset")
@I.ir_module
class Module:
    @T.prim_func(private=True, s_tir=True)
    def last_top(x: T.Buffer(("T.int64(2) * n",), elem_offset=offset), n: T.int64, at: T.Buffer((), "int64")):
        T.func_attr({"tirx.noalias": True})
        top = T.sblock_alloc_buffer((), scope="local")
        for k in T.serial(n * T.int64(2), annotations={"pragma_unroll": 1}):
            with T.sblock("top"):
                v = T.axis.reduce(n * T.int64(2), k)
                T.reads(x[v])
                T.sblock_attr({"rule": "none"})
                with T.init():
                    at[()] = T.int64(-1)
                    top[()] = T.min_value("float32")
                wins: T.let[T.bool] = T.fabs(x[v]) >= top[()]
                top[()] = T.Select(wins, T.fabs(x[v]), top[()])
                at[()] = T.Select(wins, T.Div(v, T.int64(1)), at[()])

    @R.function
    def main(x: R.Tensor((n, 2), dtype="float32"), shift: T.int64) -> R.Tuple(R.Any, R.Any, T.int64):
        cls = Module
        flat = R.reshape(R.matmul(x, metadata["ir.GenericConst"][0], out_dtype="void"), R.shape([n * 2]))
        at = R.call_tir(cls.last_top, (flat, n), out_ty=R.Tensor((), dtype="int64"))
        sizes = R.shape_to_tensor(R.shape_of(x)) + R.arange(T.int64(0), T.int64(2), dtype="int64") + R.size(x)
        moved: T.int64 = n + shift
        return (at, sizes, moved)
"""


def test_a_module_as_tvm_prints_it(load):
    at, sizes, moved = load(from_source(PRINTED, constants=[np.float32([[0, 1], [1, 0]])]))["main"](DATA, -5)
    assert (at.numpy(), sizes.numpy().tolist(), moved) == (2, [6, 7], -3)


def test_an_index_map_and_a_typed_scalar_as_tvm_prints_them():
    text = """
        @R.function
        def main(x: R.Tensor((2,), dtype="int64")):
            hot = R.one_hot(x, T.float64(2.0), T.float64(0.0), depth=4, axis=-1)
            return R.layout_transform(hot, index_map=T.index_map(lambda i, j: (j // 2, i, j % 2)))"""
    result = relax.compile(from_source(text), "numpy")([3, 0])
    assert result.dtype == "float64" and result.tolist() == [[[0, 0], [2, 0]], [[0, 2], [0, 0]]]


def test_a_kernel_that_updates_its_argument_must_be_called_so():
    text = """
        @I.ir_module
        class M:
            @T.prim_func
            def bump(a: T.Buffer((2, 2)), b: T.Buffer((2, 2))):
                a[0, 1] = a[1, 1] + b[0, 0]

            @R.function
            def main(x: R.Tensor((2, 2), "float32")):
                return R.call_tir_inplace(M.bump, (-x, x + x), INDEX, R.Tensor((2, 2), "float32"))"""
    assert relax.compile(from_source(text, {"INDEX": 0}))(DATA).tolist() == [[-1, -2], [-3, -4]]
    with pytest.raises(IRError, match="updates its parameters"):
        from_source(text, {"INDEX": 1})


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_the_extreme_floats_are_finite(dtype):
    assert (
        -relax.tir.min_value(dtype).value
        == relax.tir.max_value(dtype).value
        == float(ml_dtypes.finfo(dtype).max)
    )
