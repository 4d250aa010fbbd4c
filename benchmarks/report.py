"""The results of a race, as JSON and as Markdown."""

import math
import platform
import re
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.engines import ENGINES
from benchmarks.race import Result, speedup


def processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    facts = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)$", text, re.MULTILINE))
    if "model name" not in facts:
        return platform.processor() or platform.machine()
    # Virtual machines often hide the marketing name, but the family tells the generation.
    return f"{facts['model name']} (family {facts.get('cpu family')}, model {facts.get('model')})"


@dataclass
class Report:
    """The results of every engine, by workload."""

    engines: list[str]
    threads: int
    rounds: int
    processor: str = field(default_factory=processor_name)
    workloads: dict[str, dict[str, Result]] = field(default_factory=dict)

    @property
    def ours(self) -> list[str]:
        return [name for name in self.engines if ENGINES[name].role == "ours"]

    def geometric_mean(self, ours: str) -> float | None:
        """The mean speedup. There is none if a workload has none, as leaving it out would flatter us."""
        ratios = [speedup(results, ours) for results in self.workloads.values()]
        return statistics.geometric_mean(ratios) if ratios and None not in ratios else None

    def as_json(self) -> dict[str, object]:
        def record(result: Result) -> dict[str, object]:
            error = result.error if math.isfinite(result.error) else None
            return asdict(result) | {"seconds": result.seconds, "spread": result.spread, "error": error}

        return {
            "processor": self.processor,
            "threads": self.threads,
            "rounds": self.rounds,
            "workloads": {
                workload: {
                    "engines": {name: record(result) for name, result in results.items()},
                    "speedup": {ours: speedup(results, ours) for ours in self.ours},
                }
                for workload, results in self.workloads.items()
            },
            "geometric_mean": {ours: self.geometric_mean(ours) for ours in self.ours},
        }

    def as_markdown(self) -> str:
        every = [(w, name, r) for w, results in self.workloads.items() for name, r in results.items()]
        versions = {name: result.version for _, name, result in every if result.version}
        failures = [f"- {w}, {name}: {' '.join(r.failure.split())}" for w, name, r in every if r.failure]
        parts = [
            f"{self.processor}; threads: {self.threads}; rounds: {self.rounds}; "
            + ", ".join(f"{name} {version}" for name, version in versions.items()),
            "Latency in ms: the median, and half the interquartile range of the rounds.",
            markdown_table(self._latency_rows()),
            "Cold compile time in s.",
            markdown_table(self._rows(lambda r: _number(r.compile_seconds))),
            "Peak memory of the process in MB: after compiling / after running.",
            markdown_table(self._rows(_memory)),
            "Relative L2 distance from the outputs of the first peer.",
            markdown_table(self._rows(lambda r: f"{r.error:.0e}" if r.seconds else "-")),
        ]
        if failures:
            parts += ["Failures (marked ! where there is a time):", "\n".join(failures)]
        return "\n\n".join(parts)

    def _rows(self, cell: Callable[[Result], str]) -> list[list[str]]:
        body = [[w, *(cell(results[name]) for name in self.engines)] for w, results in self.workloads.items()]
        return [["workload", *self.engines], *body]

    def _latency_rows(self) -> list[list[str]]:
        head, *body = self._rows(latency)
        if not self.ours:
            return [head, *body]
        head += [f"best peer / {ours}" for ours in self.ours]
        for row, results in zip(body, self.workloads.values()):
            row += [_number(speedup(results, ours)) for ours in self.ours]
        means = [_number(self.geometric_mean(ours)) for ours in self.ours]
        return [head, *body, ["geometric mean", *[""] * len(self.engines), *means]]


def latency(result: Result) -> str:
    """A result's time in milliseconds, with its spread."""
    if result.seconds is None:
        return "failed"
    spread = "" if result.spread is None else f" ±{result.spread:.0%}"
    return _number(result.seconds * 1e3) + spread + (" !" if result.failure else "")


def _memory(result: Result) -> str:
    peaks = (result.compile_peak_bytes, result.peak_bytes)
    return " / ".join("-" if peak is None else f"{peak / 1e6:.0f}" for peak in peaks)


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"


def markdown_table(rows: list[list[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(*rows)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    padded = [[row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in [padded[0], rule, *padded[1:]])
