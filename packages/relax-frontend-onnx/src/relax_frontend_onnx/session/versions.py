"""The compiled versions of one model that a session needs in order to be as lenient as ONNX Runtime.

The first version believes the names of the inputs' sizes, which gives the best code. ONNX Runtime takes those
only as hints. So a call that this version refuses for its shapes gets another:

1. one in which the sizes that share a name, but have differed in some call, are separate symbols;
2. failing that, one for exactly the call's shapes, in which no rank can depend on a size.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from relax.driver import Model
from relax.errors import ShapeError
from relax.runtime import StopFlag
from relax_frontend_onnx.session.description import Description, Size

Shapes = dict[str, list[Size]]
Compile = Callable[[Shapes, list[str]], Model]
"""Is given the shapes that replace the declared ones, and the initialisers that callers override."""

_MOST_VERSIONS = 4
"""Besides the first. Each has its own packed weights, so the one that was used longest ago is dropped."""
_REMEMBERED_SHAPES = 256
_log = logging.getLogger("relax")


def _shapes_in(feed: Mapping[str, Any]) -> tuple[tuple[str, tuple[int, ...]], ...]:
    return tuple((name, value.shape) for name, value in feed.items() if isinstance(value, np.ndarray))


class Versions:
    def __init__(self, description: Description, compile: Compile, first: Model | None) -> None:
        self._description, self._compile, self._first = description, compile, first
        self._models: dict[str, Model] = {}
        self._chosen: dict[Hashable, tuple[Shapes, list[str]]] = {}
        """For the shapes of some calls that the first version refused, the version that served."""
        self._names = {
            (name, axis): size
            for name, entry in description.inputs.items()
            for axis, size in enumerate(entry.shape or ())
            if isinstance(size, str)
        }
        self._with_state: Model | None = None
        """Under `state=`, the version that served the last call."""
        self._lock = threading.Lock()

    def run(self, feed: dict[str, Any], stop: StopFlag | None) -> tuple[Model, list[Any]]:
        """The version that served, and all outputs."""
        failure, overrides = None, len(feed) > len(self._description.inputs)  # a feed has every input
        was_refused = self._chosen and _shapes_in(feed) in self._chosen
        if self._first is not None and not overrides and not was_refused:
            try:
                return self._first, self._call(self._first, feed, stop)
            except ShapeError as error:
                failure = error
        key, overridden = _shapes_in(feed), sorted(feed.keys() - self._description.inputs.keys())
        shapes = dict(key)
        for version in self._candidates(key, shapes, overridden):
            try:
                model = self._model(*version)
                results = self._call(model, feed, stop)
            except ShapeError as error:
                failure = error if failure is None or version[0] != self._exact(shapes) else failure
                continue
            if len(self._chosen) >= _REMEMBERED_SHAPES:
                self._chosen = {}
            self._chosen[key] = version
            return model, results
        assert failure is not None
        raise failure

    def _call(self, model: Model, feed: dict[str, Any], stop: StopFlag | None) -> list[Any]:
        """A session has one state, which goes along to whichever version serves."""
        if (last := self._with_state) is not None and last is not model:
            model.state.write(last.state.read(), calls=last.state.calls)
        results = model.run(feed, stop)
        if model.state.names:
            self._with_state = model
        return results

    def _candidates(
        self, key: Hashable, shapes: Mapping[str, tuple[int, ...]], overridden: list[str]
    ) -> Iterator[tuple[Shapes, list[str]]]:
        if (known := self._chosen.get(key)) is not None:
            yield known
        if (separated := self._separated(shapes)) or overridden or self._first is None:
            yield separated, overridden
        if exact := self._exact(shapes):
            yield exact, overridden

    def _separated(self, shapes: Mapping[str, tuple[int, ...]]) -> Shapes:
        """The shapes of the inputs whose declared ones do not describe this call and all earlier ones."""
        with self._lock:
            groups: dict[
                str, dict[int, str]
            ] = {}  # for each name, the new name of each length that it has here
            for (name, axis), symbol in self._names.items():
                if name in shapes:
                    group = groups.setdefault(symbol, {shapes[name][axis]: symbol})
                    self._names[name, axis] = group.setdefault(shapes[name][axis], f"{name}_dim{axis}")
            names = dict(self._names)
        changed: Shapes = {}
        for name, entry in self._description.inputs.items():
            shape = [names.get((name, axis), size) for axis, size in enumerate(entry.shape or ())]
            if name in shapes and len(shapes[name]) != len(shape):  # the file does not give its rank
                changed[name] = [None] * len(shapes[name])
            elif name in shapes and shape != entry.shape:
                changed[name] = shape
        return changed

    def _exact(self, shapes: Mapping[str, tuple[int, ...]]) -> Shapes:
        inputs = self._description.inputs
        return {
            name: list(shape)
            for name, shape in shapes.items()
            if name in inputs and list(shape) != inputs[name].shape
        }

    def _model(self, shapes: Shapes, overridden: list[str]) -> Model:
        with self._lock:
            model = self._models.pop(key := repr((shapes, overridden)), None)
            if model is None:
                _log.info("a call needs another version of the model, for the shapes %s", shapes)
                model = self._compile(shapes, overridden)
            self._models = dict([*self._models.items(), (key, model)][-_MOST_VERSIONS:])
            return model
