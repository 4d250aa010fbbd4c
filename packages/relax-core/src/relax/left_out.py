"""What Apache TVM has and Relax leaves out on purpose, with what to write instead."""

from collections.abc import Callable
from typing import Any

from relax.errors import UnsupportedError

_ADVICE = {
    "a program runs on one device: pass it to VirtualMachine, and drop the annotations": """
        VDevice vdevice lookup_vdevice module_global_infos dummy_global_info hint_on_device to_vdevice
        UpdateVDevice distributed dist ccl ccl_allreduce ccl_allgather ccl_broadcast_from_worker0
        IPCAllReduceRewrite LowerGPUIPCAllocStorage
    """,
    "there is no C++ runtime: call a Python function from register_func by call_dps_packed": """
        call_extern call_pure_extern call_packed call_cpacked tvm_call_packed call_builtin_with_ctx
        call_inplace_packed call_py_func pyfunc BasePyModule ExecBuilder ExternModule ObjectModule
        SourceModule AttachExternModules add_extern rpc
    """,
    "a kernel has no pointers and no intrinsics: write the loops, which the target vectorises": """
        address_of tvm_access_ptr call_intrin call_llvm_intrin call_llvm_pure_intrin Ramp ramp Broadcast
        Shuffle tvm_storage_sync tvm_thread_allreduce
    """,
    "write the loop with T.thread_binding": "launch_thread env_thread",
    "a kernel's loop has no exit: write `while` with the condition": "break_loop continue_loop",
    "write a Python function that returns the value, and call it from decorated code": "macro",
    "weights are packed when the program is compiled: make them constants with BindParams": """
        LiftTransformParams LazyTransformParams LazyGetInput LazySetOutput BundleModelParams
        SplitLayoutRewritePreproc
    """,
    "each target schedules its kernels itself, and relax.tune searches for better schedules": """
        MetaScheduleApplyDatabase MetaScheduleTuneIRMod MetaScheduleTuneTIR meta_schedule dlight
        static_shape_tuning
    """,
    "leave the step out, and say what is wanted with split, unroll, cache_read or cache_write": """
        annotate unannotate blockize storage_align set_scope pad_einsum reindex add_unit_loop rolling_buffer
    """,
    "write it with te.sum, te.prod, te.max and te.min, or as the loops of a T.prim_func": """
        comm_reducer CommReducer scan extern_primfunc
    """,
    "bind a loop with the name of the axis, as in sch.bind(loop, 'threadIdx.x')": "thread_axis",
    "leave it out, since Gradient differentiates every operator as it is": "DecomposeOpsForTraining",
    "leave it out, since print_ needs no effect and all layers are inlined": "IOEffect SubroutineMixin",
    "change the bindings with a PyExprMutator, or with relax.dpl.rewrite_bindings": "DataflowBlockRewrite",
    "choose the loop for compute_at yourself": "sample_compute_location",
    "give tensorize the name of one of the target's matrix instructions": "TensorIntrin",
    "replace the call with LegalizeOps(customize_legalize_map)": "AlterOpImpl SplitCallTIRByPattern",
    "write the rewrite with relax.dpl.rule or rewrite_call": "rewriter PatternMatchingRewriter",
    "keep keys and values in an nn.KVCache, or run the model with relax.llm": "PagedKVCache TIRPagedKVCache",
    "call the operators of relax.op, which take te tensors too": "topi",
}
_LEFT_OUT = {name: advice for advice, names in _ADVICE.items() for name in names.split()}


class LeftOutError(UnsupportedError, AttributeError):
    """A name of TVM's that Relax does not have."""


def refuse_left_out(name: str) -> None:
    """Raise if `name`, which a module lacks, is one that a program from TVM may ask for."""
    if name in _LEFT_OUT:
        raise LeftOutError(f"Relax leaves out TVM's {name}; {_LEFT_OUT[name]}")


class _LeftOut:
    """Stands for a name that is left out. It can be imported, and any use of it says what to write."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, *args: object, **options: object) -> None:
        refuse_left_out(self._name)

    __getattr__ = __getitem__ = __mro_entries__ = __instancecheck__ = __call__


def left_out(name: str) -> Any:
    """What a module gives for a name of TVM's that it lacks on purpose, or None for any other name."""
    return _LeftOut(name) if name in _LEFT_OUT else None


def lacking(module: str) -> Callable[[str], Any]:
    """The `__getattr__` of a module, for the names that it does not have."""

    def get(name: str) -> Any:
        if (stand_in := left_out(name)) is None:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return stand_in

    return get
