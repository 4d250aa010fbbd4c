"""Placing a graph's nodes in rows, top to bottom. Each row is ordered so that few edges cross.

An edge that passes some rows gets a *lane*: a narrow, unseen node in each, so that it runs between the boxes.
The constants below change only how the picture looks.
"""

from __future__ import annotations

import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

_LONGEST_EDGE = 12
"""The most rows that an edge with a lane spans. A longer one is drawn only when its box is chosen."""
_MOST_USERS = 8
"""If a node has more users, only the nearest get lanes. Those of a mask would hide all else."""
_LANE = 0.08
"""The room for an edge that passes a row, where a node takes 1."""
_SWEEPS = 5
"""How often the rows are sorted. More sweeps seldom remove another crossing."""

Point = tuple[float, int]
"""A column and a row."""


@dataclass(frozen=True)
class Layout:
    nodes: list[Point]
    bends: list[list[Point] | None]
    """Where each edge crosses the rows between its ends, or None if it is too long to be given room."""


def _rows(bands: Sequence[int], edges: Sequence[tuple[int, int]]) -> list[int]:
    """The row of each node. It is as low as it can be, so that the node stands just above its first user."""
    rows = [0] * sum(bands)
    band_of = [band for band, count in enumerate(bands) for _ in range(count)]
    edges = [(source, user) for source, user in edges if band_of[source] == band_of[user]]
    # First put each node below all that it reads. Then, from the end, move it down to its first user.
    for source, user in sorted(edges):
        rows[user] = max(rows[user], rows[source] + 1)
    lowest: dict[int, int] = {}
    for source, user in sorted(edges, reverse=True):
        rows[source] = lowest[source] = min(lowest.get(source, rows[user]), rows[user] - 1)
    # So far each band starts at the row 0.
    top = 0
    for start, stop in itertools.pairwise(itertools.accumulate(bands, initial=0)):
        rows[start:stop] = [top + row for row in rows[start:stop]]
        top = max(rows[start:stop], default=top) + 1
    return rows


def _side_by_side(members: Sequence[int], nodes: int) -> dict[int, float]:
    """The columns of one row's members, with its boxes centred on 0. Those from `nodes` on are lanes."""
    centres, end = {}, 0.0
    for index in members:
        width = 1 if index < nodes else _LANE
        centres[index], end = end + width / 2, end + width
    middle = statistics.fmean([centres[index] for index in members if index < nodes] or centres.values())
    return {index: centre - middle for index, centre in centres.items()}


def _columns(rows: list[int], links: list[tuple[int, int]], nodes: int) -> list[float]:
    """Sugiyama's barycentre method: sweep down and up, sorting each row by where its neighbours stand."""
    members: dict[int, list[int]] = defaultdict(list)
    above: dict[int, list[int]] = defaultdict(list)
    below: dict[int, list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        members[row].append(index)
    for source, user in links:
        above[user].append(source)
        below[source].append(user)
    columns = [0.0] * len(rows)
    for sweep in range(_SWEEPS):
        neighbours = below if sweep % 2 else above
        for row in sorted(members, reverse=neighbours is below):
            members[row].sort(key=lambda i: statistics.fmean(columns[j] for j in neighbours[i] or [i]))
            for index, column in _side_by_side(members[row], nodes).items():
                columns[index] = column
    left = min(columns, default=0)
    return [round(column - left, 3) for column in columns]


def lay_out(bands: Sequence[int], edges: Sequence[tuple[int, int]]) -> Layout:
    """Place groups of consecutive nodes below each other. `bands` says how many each has.

    Each edge leads from a node's number to a higher one.
    """
    count, rows, users = sum(bands), _rows(bands, edges), Counter(source for source, _ in edges)
    lanes: list[range | None] = []
    links: list[tuple[int, int]] = []
    for source, user in edges:
        between = range(rows[source] + 1, rows[user])
        fits = len(between) < (_LONGEST_EDGE if users[source] <= _MOST_USERS else 2)
        if not fits:
            lanes.append(None)
            continue
        lanes.append(lane := range(len(rows), len(rows) + len(between)))  # the numbers of its unseen nodes
        rows += between
        links += itertools.pairwise([source, *lane, user])
    points = list(zip(_columns(rows, links, count), rows))
    return Layout(points[:count], [None if lane is None else [points[i] for i in lane] for lane in lanes])
