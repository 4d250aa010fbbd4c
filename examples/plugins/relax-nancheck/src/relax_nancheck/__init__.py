"""The entry module. Every start of Relax imports it, so it only says where things are."""

from relax.plugins import hookimpl

RELAX_API_VERSION = 1


@hookimpl
def relax_targets():
    return {"nancheck": "relax_nancheck.backend:NanCheckBackend"}
