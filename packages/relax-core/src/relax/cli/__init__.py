"""The `relax` command."""

from relax.cli.app import main

__all__ = ["main"]
