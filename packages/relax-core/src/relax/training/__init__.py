"""Losses, optimisers and the trainer, which the package relax-nn implements."""

from typing import TYPE_CHECKING

from relax.plugins import forwarding

if TYPE_CHECKING:
    from relax_nn.training import *  # noqa: F403
else:
    __getattr__, __dir__ = forwarding(__name__, plugin="nn", parts=("setup_trainer", "trainer", "utils"))
