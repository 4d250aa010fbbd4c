"""Core's own passes and target, declared through the hooks that any plugin uses."""

from typing import TYPE_CHECKING

from relax.plugins import hookimpl

if TYPE_CHECKING:
    from relax.transform import PipelineBuilder

RELAX_API_VERSION = 1


@hookimpl
def relax_passes() -> dict[str, str]:
    return {
        "PrintIR": "relax.transform.instruments:PrintIR",
    }


@hookimpl
def relax_targets() -> dict[str, str]:
    return {}


@hookimpl
def relax_pipeline(pipeline: "PipelineBuilder") -> None:
    pipeline.add("lower")
