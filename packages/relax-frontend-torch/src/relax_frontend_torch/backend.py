"""The backend of `torch.compile(model, backend="relax")`. What it cannot compile runs in eager mode."""

import threading
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis
from torch._functorch._aot_autograd.descriptors import ForwardTokenAOTInput, PlainAOTInput
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import unset_fake_temporarily

from relax.errors import InputError, UnsupportedError
from relax.runtime import Target
from relax_frontend_torch import registry
from relax_frontend_torch.aliases import refuse_overlapping_lists
from relax_frontend_torch.decompositions import rewrites
from relax_frontend_torch.kept_whole import idle_dropout_as_its_input, whole_resizes
from relax_frontend_torch.layouts import refuse_reads_of_inputs, refuse_unknown_layouts
from relax_frontend_torch.partition import partitioned
from relax_frontend_torch.parts import warn_of_eager_mode

_OPTIONS = ("target", "freeze")


def _span(tensor: torch.Tensor) -> range:
    """The addresses from a tensor's first element to its last."""
    if not tensor.numel():
        return range(0)
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


def _overlap(args: Sequence[Any], written: Container[int]) -> bool:
    """Whether a write into one of the inputs at `written` may change another input."""
    spans = [(_span(arg), i in written) for i, arg in enumerate(args) if isinstance(arg, torch.Tensor)]
    # In the order of their starts, a span overlaps an earlier one if it starts before the furthest end.
    end_of_any = end_of_written = 0
    for start, stop, is_written in sorted((span.start, span.stop, flag) for span, flag in spans if span):
        if start < (end_of_any if is_written else end_of_written):
            return True
        end_of_any = max(end_of_any, stop)
        if is_written:
            end_of_written = max(end_of_written, stop)
    return False


def _refuse_gradients(*_: Any) -> Any:
    raise UnsupportedError("it needs gradients. Make the call under torch.no_grad() to have it compiled")


def _target_for(examples: Sequence[Any], asked: Target | None) -> Target:
    """The target for a graph with these inputs: the one that was `asked` for, or else that of their device.

    Beside tensors on a GPU, PyTorch allows scalars on the CPU.
    """
    devices = {example.device for example in examples if isinstance(example, torch.Tensor)}
    if not (others := sorted(devices - {torch.device("cpu")}, key=str)):
        return Target(asked)
    if len(others) > 1 or others[0].type != "cuda" or (asked and asked.backend.device_kind != "cuda"):
        raise UnsupportedError(f"it has tensors on the device {' and '.join(map(str, others))}")
    return asked or Target("cuda")


def _compiled(
    module: torch.fx.GraphModule, examples: Sequence[Any], target: Target, freeze: bool
) -> Callable[..., Any]:
    """Lower a graph to functional ATen operators with AOTAutograd, and compile that."""
    refuse_overlapping_lists(module)
    written: set[int] = set()

    def compile_inference(graph: torch.fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        # PyTorch merges inputs that overlap, and takes subclasses of tensors apart.
        origins = [node.meta.get("desc") for node in graph.graph.find_nodes(op="placeholder")]
        plain = [origin for origin in origins if not isinstance(origin, ForwardTokenAOTInput)]
        if plain != [PlainAOTInput(i) for i in range(len(examples))]:
            raise UnsupportedError("it writes into inputs that overlap, or is given a subclass of Tensor")
        refuse_unknown_layouts(graph)
        refuse_reads_of_inputs(graph)
        facts: Any = TracingContext.get().fw_metadata
        written.update(i for i, info in enumerate(facts.input_info) if info.mutates_data)
        has_tokens = plain != origins  # those order effects, and shift the positions of the other inputs
        frozen = set(facts.static_input_indices) - written if freeze and not has_tokens else set()
        with unset_fake_temporarily():  # the graph's literals are real tensors, which are read here
            return partitioned(graph, frozen, target)

    backend = aot_autograd(
        fw_compiler=_refuse_gradients,
        inference_compiler=compile_inference,
        decompositions=rewrites(registry.converters()),
        keep_inference_input_mutations=True,
    )
    with whole_resizes(), idle_dropout_as_its_input():
        compiled: Callable[..., Any] = backend(module, examples)
    if not written:
        return compiled
    first_overlap = threading.Lock()  # it is never released, so only one call warns

    # The graph was traced as if its inputs were apart, and PyTorch does not check that later ones are.
    def checked(*args: Any) -> Any:
        if not _overlap(args, written):
            return compiled(*args)
        if first_overlap.acquire(blocking=False):
            warn_of_eager_mode("a call, because it writes into an input that overlaps another")
        return module(*args)

    return checked


def compile_graph(
    module: torch.fx.GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compile a graph that TorchDynamo captured. Every `mode` means the same.

    The option "target" is that of `relax.compile`. With "freeze", the weights are packed into the code at
    the first call, and later writes to them are not seen.
    """
    options = options or {}
    if unknown := set(options).difference(_OPTIONS):
        raise InputError(
            f"the relax backend has the options 'target' and 'freeze', not {', '.join(map(repr, unknown))}"
        )
    if not isinstance(freeze := options.get("freeze", False), bool):
        raise InputError(f"the option 'freeze' is True or False, not {freeze!r}")
    asked = None if options.get("target") is None else Target(options["target"])
    try:
        return _compiled(module, examples, _target_for(examples, asked), freeze)
    except RestartAnalysis:  # TorchDynamo's own signal to trace again
        raise
    except Exception as error:
        warn_of_eager_mode(f"a whole graph: {error}")
        eager: Callable[..., Any] = module
        return eager
