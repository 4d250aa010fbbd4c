"""The entry module. Every start of Relax imports it, so it only says where things are.

The plugin's pass is of level 3: a build takes it up with `PassContext(required_pass=["PartitionForBlas"])`.
"""

from relax.plugins import hookimpl

RELAX_API_VERSION = 1


@hookimpl
def relax_passes():
    return {"PartitionForBlas": "relax_blas.offload:partition_for_blas"}


@hookimpl
def relax_codegens():
    return {"blas": "relax_blas.offload:compile_function"}


@hookimpl
def relax_pipeline(pipeline):
    pipeline.add("offload", "PartitionForBlas")
