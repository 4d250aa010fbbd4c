"""Analyses and rewrites of written loops, which the script's parser, schedules and targets share."""

from relax.tir.loops.copying import Copier, Relocator, in_lanes
from relax.tir.loops.dependence import (
    Access,
    accesses,
    dependence_of,
    obstacle_to_lockstep,
    tells_apart,
    varying_in,
    without_races,
)
from relax.tir.loops.ranges import Range, box_of, range_of

__all__ = [
    "Access",
    "Copier",
    "Range",
    "Relocator",
    "accesses",
    "box_of",
    "dependence_of",
    "in_lanes",
    "obstacle_to_lockstep",
    "range_of",
    "tells_apart",
    "varying_in",
    "without_races",
]
