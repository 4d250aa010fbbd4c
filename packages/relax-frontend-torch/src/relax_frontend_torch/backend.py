"""The backend of `torch.compile(model, backend="relax")`."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext

import relax
from relax.errors import InputError, UnsupportedError
from relax.runtime import Target
from relax_frontend_torch import registry
from relax_frontend_torch.decompositions import rewrites
from relax_frontend_torch.graph import Translator, recorded_value
from relax_frontend_torch.interface import Input, parameters, value_of
from relax_frontend_torch.node import Node
from relax_frontend_torch.refusals import refuse_training, refuse_unsupported
from relax_frontend_torch.tensors import to_array, to_tensor
from relax_frontend_torch.watching import fingerprint, load_into_memory

_CHANGES_ALLOWED = 1
"""A weight that changes more often than this becomes an ordinary input, so that it stops causing builds."""


@dataclass(frozen=True)
class _Build:
    """Code with the weights at `frozen` inside it. `passed` are the positions of its inputs."""

    model: relax.Model
    frozen: list[int]
    fingerprints: list[object]
    passed: list[int]
    changes: Counter[int]


def _memory_order(recorded: Any) -> list[int] | None:
    """The axes of an output from the slowest to the fastest, unless that is their own order."""
    if not isinstance(recorded, torch.Tensor):
        return None
    strides = [
        stride.node.hint if isinstance(stride, torch.SymInt) else stride for stride in recorded.stride()
    ]
    if not all(strides):
        return None
    order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
    return None if order == sorted(order) else order


class CompiledGraph:
    """One graph of a model. It is built on the first call, which brings the values of the weights."""

    _boxed_call = True

    def __init__(self, module: torch.fx.GraphModule, weights: Sequence[int], target: Target) -> None:
        self.module, self.weights, self.target = module, list(weights), target
        self.placeholders = list(module.graph.find_nodes(op="placeholder"))
        results: Any = module.graph.output_node().args[0]
        self.results = [node.meta["val"] if isinstance(node, torch.fx.Node) else node for node in results]
        # The code after a graph break may rely on the strides that eager mode gives.
        self.orders = list(map(_memory_order, self.results))
        self.builds: dict[tuple[int, ...], _Build] = {}
        """By the identities of the weights, since all instances of a module share their graph."""
        self._lock = threading.Lock()

    def __call__(self, args: list[Any]) -> list[Any]:
        with self._lock:
            build = self._current(args)
        given = [to_array(args[i]) if isinstance(args[i], torch.Tensor) else args[i] for i in build.passed]
        arrays = iter(build.model.vm.call("main", given))
        outputs: list[Any] = []
        for recorded, order in zip(self.results, self.orders):
            if isinstance(recorded, torch.Tensor):
                tensor = to_tensor(next(arrays))
                outputs.append(tensor.movedim(tuple(range(len(order))), tuple(order)) if order else tensor)
            else:
                outputs.append(None if recorded is None else next(arrays).item())
        return outputs

    def _current(self, args: Sequence[Any]) -> _Build:
        key = tuple([id(args[i]) for i in self.weights])
        build = self.builds.get(key)
        if build is None:
            changes = Counter[int]()
            for i in self.weights:
                weakref.finalize(args[i], _forget, weakref.ref(self), key)
        else:
            found = [fingerprint(args[i]) for i in build.frozen]
            if found == build.fingerprints:
                return build
            changes = build.changes + Counter(
                i for i, new, old in zip(build.frozen, found, build.fingerprints) if new != old
            )
        build = self.builds[key] = self._build(args, changes)
        return build

    def _build(self, args: Sequence[Any], changes: Counter[int]) -> _Build:
        translator = Translator()
        steady = [i for i in self.weights if changes[i] <= _CHANGES_ALLOWED]
        load_into_memory([args[i] for i in steady])
        constants = {i: translator.constant(args[i]) for i in steady}
        fingerprints = {i: found for i in steady if (found := fingerprint(args[i])) is not None}
        values: dict[int, Any] = {i: constants[i] for i in fingerprints}
        inputs = {}
        for i, node in enumerate(self.placeholders):
            recorded = recorded_value(node)
            if isinstance(recorded, int | float):
                values[i] = recorded
            elif i not in values:
                inputs[i] = Input(node.name, recorded)
        params = parameters(list(inputs.values()), translator.sizes)
        with translator.scope(params):
            for (i, entry), param in zip(inputs.items(), params):
                node = self.placeholders[i]
                values[i] = translator.settle(Node(translator, node), value_of(entry, param), entry.recorded)
            results = translator.run(self.module, [values[i] for i in range(len(args))])
            body = translator.close(
                [
                    relax.op.permute_dims(value, order) if order else value
                    for value, order in zip(results, self.orders)
                    if value is not None
                ]
            )
        model = relax.compile(translator.module(params, body), self.target)
        return _Build(model, list(fingerprints), list(fingerprints.values()), list(inputs), changes)


def _forget(graph: "weakref.ref[CompiledGraph]", key: tuple[int, ...]) -> None:
    if alive := graph():
        alive.builds.pop(key, None)


def _refuse_gradients(*_: Any) -> Any:
    raise UnsupportedError(
        "this call needs gradients, but the relax backend compiles inference. Make the call under "
        "torch.no_grad() or torch.inference_mode()"
    )


def compile_graph(
    module: torch.fx.GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compile a graph that TorchDynamo captured. The one option is "target"; every `mode` means the same."""
    if unknown := set(options or ()) - {"target"}:
        raise InputError(
            f"the relax backend has the one option 'target', not {', '.join(map(repr, unknown))}"
        )
    target = Target((options or {}).get("target"))
    devices = {example.device.type for example in examples if isinstance(example, torch.Tensor)}
    if others := (devices | {target.backend.device_kind}) - {"cpu"}:
        raise UnsupportedError(f"the relax backend runs on the CPU, not on {others.pop()}; use torch.export")
    supported = registry.converters()

    def compile_inference(graph: torch.fx.GraphModule, _: Sequence[Any]) -> CompiledGraph:
        refuse_training(graph)
        refuse_unsupported(graph, supported)
        facts: Any = TracingContext.get().fw_metadata
        placeholders = graph.graph.find_nodes(op="placeholder")
        weights = [
            i
            for i in facts.static_input_indices
            if i not in facts.mutated_inp_runtime_indices
            and isinstance(recorded := recorded_value(placeholders[i]), torch.Tensor)
            and all(isinstance(size, int) for size in recorded.shape)
        ]
        return CompiledGraph(graph, weights, target)

    backend = aot_autograd(
        fw_compiler=_refuse_gradients,
        inference_compiler=compile_inference,
        decompositions=rewrites(supported),
        keep_inference_input_mutations=False,
    )
    compiled: Callable[..., Any] = backend(module, examples)
    return compiled
