"""The entry point that core loads. It must not import cupy."""

from typing import TYPE_CHECKING

from relax.plugins import hookimpl

if TYPE_CHECKING:
    from relax.transform import PipelineBuilder

RELAX_API_VERSION = 1


@hookimpl
def relax_passes() -> dict[str, str]:
    return {"ShareLongRows": "relax_target_cuda.long_rows.rewriting:share_long_rows"}


@hookimpl
def relax_pipeline(pipeline: "PipelineBuilder", target: str) -> None:
    if target == "cuda":
        # This must come first, since folding would turn quantised weights into floats.
        pipeline.insert_before("FoldConstant", "FakeQuantizationToInteger")
        pipeline.insert_before("FuseOps", "ShareLongRows")


@hookimpl
def relax_targets() -> dict[str, str]:
    return {"cuda": "relax_target_cuda.backend:CUDABackend"}
