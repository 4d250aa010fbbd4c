"""`InferenceSession`."""

from __future__ import annotations

import functools
import json
import os
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from operator import methodcaller
from pathlib import Path
from typing import Any

from relax.driver import Model
from relax.errors import InputError, RelaxError, ShapeError, StoppedError, UnsupportedError
from relax_frontend_onnx.session.binding import IOBinding
from relax_frontend_onnx.session.description import Description, ModelMetadata, NodeArg
from relax_frontend_onnx.session.echo import Echo, is_of_onnx_runtime
from relax_frontend_onnx.session.errors import failure, translated
from relax_frontend_onnx.session.options import SessionOptions, asks_to_shrink, stop_flag_of
from relax_frontend_onnx.session.source import Source
from relax_frontend_onnx.session.values import as_ort_value
from relax_frontend_onnx.session.versions import Versions

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_TERMINATED = "Exiting due to terminate flag being set to true."


def provider_names(providers: Sequence[Any] | None) -> list[str]:
    """A provider is a name, or a name with its options."""
    return [each if isinstance(each, str) else each[0] for each in providers or ()]


def _first_version(source: Source) -> tuple[Model | None, str]:
    """The model for its declared shapes, and its declarations.

    Those shapes may lack a rank or contradict each other. Then there is no model until a call shows real
    ones.
    """
    try:
        first = source.compile({}, [])
    except (ShapeError, UnsupportedError) as error:
        if isinstance(error, UnsupportedError) and "rank" not in str(error):
            raise
        declarations = source.declarations()
        if all(entry.is_fixed for entry in Description(declarations, {}).inputs.values()):
            raise
        return None, declarations
    return first, first.exe.routines[first.function].attrs["onnx_declarations"]


def _replaced_initializers(options: Any, declarations: str) -> Mapping[str, Any]:
    """What `add_initializer` has put into ONNX Runtime's own `SessionOptions`."""
    names = json.loads(declarations)["initializers"] if is_of_onnx_runtime(options, "SessionOptions") else ()
    return Echo(dict.fromkeys(names, "float32"), options).replaced() if names else {}


class InferenceSession:
    """A compiled model behind the interface of `onnxruntime.InferenceSession`.

    `keywords` are those of `relax.compile`, such as `precision`. Many threads may call `run` at once.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **keywords: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise InputError(f"Unable to load from type '{type(path_or_bytes)}'")
        given = path_or_bytes if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._model_path: str | None = None if isinstance(given, bytes) else given
        self._model_bytes: bytes | None = given if isinstance(given, bytes) else None
        self._sess_options = options = SessionOptions() if sess_options is None else sess_options
        self._events: list[dict[str, Any]] | None = [] if options.enable_profiling else None
        self._started = time.time_ns()
        try:
            source = Source(given, options, keywords)
            first, declarations = _first_version(source)
            if replaced := _replaced_initializers(options, declarations):
                source.replace(replaced)
                first, declarations = _first_version(source)
            if options.optimized_model_filepath:  # callers load that file later, and any equal model will do
                source.save_copy(options.optimized_model_filepath)
        except RelaxError as error:
            raise translated(error) from error
        self._description = Description(declarations, getattr(options, "relax_sizes", {}))
        if first is not None:
            self._description.adopt(first.inputs, first.outputs)
        self._versions = Versions(self._description, source.compile, first)
        self._provider = CUDA if first is not None and first.vm.device.kind == "cuda" else CPU
        InferenceSession.set_providers(self, providers)

    # Describing

    def get_inputs(self) -> list[NodeArg]:
        return [entry.shown() for entry in self._description.inputs.values()]

    def get_outputs(self) -> list[NodeArg]:
        return [self._description.outputs[name].shown() for name in self._description.output_names]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [entry.shown() for entry in self._description.overridable.values()]

    def get_modelmeta(self) -> ModelMetadata:
        return self._description.metadata

    def get_session_options(self) -> Any:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return list(dict.fromkeys([self._provider, CPU]))

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: {} for name in self.get_providers()}

    # Libraries read these attributes of ONNX Runtime's class too.
    _inputs_meta, _outputs_meta = property(methodcaller("get_inputs")), property(methodcaller("get_outputs"))
    _model_meta, _providers = property(methodcaller("get_modelmeta")), property(methodcaller("get_providers"))

    def set_providers(
        self,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """It is `target=` that chooses the device. As in ONNX Runtime, a provider that is missing
        only warns.
        """
        for name in provider_names(providers):
            if name not in (
                *self.get_providers(),
                "AzureExecutionProvider",
            ):  # which runs no standard operator
                message = f"Specified provider {name!r} is not in available provider names."
                warnings.warn(
                    f"{message} Available providers: {', '.join(self.get_providers())!r}", stacklevel=2
                )

    def disable_fallback(self) -> None:
        """A session never changes its provider."""

    def enable_fallback(self) -> None:
        """A session never changes its provider."""

    # Running

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """The outputs of these names, or all for None or an empty list."""
        positions = None if output_names is None else self._description.positions(list(output_names))
        began = time.time_ns() if self._events is not None else 0
        results = self._run(input_feed, run_options)
        if self._events is not None:
            times = {"ts": (began - self._started) // 1000, "dur": (time.time_ns() - began) // 1000}
            where = {"pid": os.getpid(), "tid": threading.get_native_id()}
            self._events.append(
                {"cat": "Session", "name": "model_run", "ph": "X", "args": {}, **times, **where}
            )
        return [results[position] for position in positions] if positions else results

    def _run(self, input_feed: Mapping[str, Any], options: Any) -> list[Any]:
        feed = self._description.checked(input_feed)
        try:
            if options is None:
                return self._versions.run(feed, None)[1]
            if options.terminate:
                raise StoppedError
            if self._description.overridable and is_of_onnx_runtime(options, "RunOptions"):
                feed |= self._adapters.replaced(options)
            with stop_flag_of(options) as stop:
                model, results = self._versions.run(feed, stop)
        except StoppedError:
            raise failure("Fail", StoppedError, _TERMINATED) from None
        except RelaxError as error:
            raise translated(error) from error
        if asks_to_shrink(options):
            model.release_memory()
        return results

    @functools.cached_property
    def _adapters(self) -> Echo:
        """An adapter in ONNX Runtime's own `RunOptions`, as for LoRA, overrides initialisers."""
        return Echo({name: str(entry.dtype) for name, entry in self._description.overridable.items()})

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Run on another thread, which then calls `callback(results, user_data, error)`. `error` is "" or
        text.
        """

        def run() -> None:
            try:
                results, problem = self.run(output_names, feed, run_options), ""
            except Exception as error:
                results, problem = [], str(error) or type(error).__name__
            callback(results, user_data, problem)

        self._description.checked(feed := dict(input_feed))
        threading.Thread(target=run, name="relax").start()

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        return list(map(as_ort_value, self.run(output_names, input_dict_ort_values, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        if not iobinding.outputs:
            raise failure("InvalidArgument", InputError, "At least one output should be requested.")
        iobinding.deliver(self.run(list(iobinding.outputs), iobinding.inputs, run_options))

    def get_profiling_start_time_ns(self) -> int:
        return 0 if self._events is None else self._started

    def end_profiling(self) -> str:
        """With `enable_profiling`, write a trace of the runs and give its path. `relax profile` times
        kernels.
        """
        events, self._events = self._events, None
        if events is None:
            return ""
        path = f"{self._sess_options.profile_file_prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json"
        Path(path).write_text(json.dumps(events), encoding="utf-8")
        return path
