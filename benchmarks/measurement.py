"""Time and memory measurement, and the result table of a benchmark."""

import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import psutil
from tabulate import tabulate

DIFFER = "DIFFER"


@dataclass
class Table:
    title: str
    rows: list[dict[str, Any]]
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        cells = [{name: _format_cell(value) for name, value in row.items()} for row in self.rows]
        body = tabulate(cells, headers="keys", tablefmt="pipe", disable_numparse=True)
        return "\n\n".join([f"### {self.title}", body, *self.notes]) + "\n"

    @property
    def has_mismatch(self) -> bool:
        return any(value == DIFFER for row in self.rows for value in row.values())


def _format_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return str(value)


def time_call(call: Callable[[], Any], *, min_seconds: float = 1.0) -> tuple[float, Any]:
    """Return the median wall time and the result, repeating `call` for `min_seconds`."""
    times: list[float] = []
    while not times or sum(times) < min_seconds:
        started = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - started)
    return statistics.median(times), result


@dataclass
class MemoryUsage:
    """The resident set size of the process, in megabytes."""

    before: float
    peak: float


@contextmanager
def monitor_memory() -> Iterator[MemoryUsage]:
    """Sample the resident set size every 10 ms, which includes allocations by compiled code."""
    process, done = psutil.Process(), threading.Event()
    memory = MemoryUsage(*[process.memory_info().rss / 1e6] * 2)

    def sample_memory() -> None:
        while not done.wait(0.01):
            memory.peak = max(memory.peak, process.memory_info().rss / 1e6)

    sampler = threading.Thread(target=sample_memory)
    sampler.start()
    try:
        yield memory
    finally:
        done.set()
        sampler.join()


def format_agreement(agree: Any) -> str:
    return "agree" if agree else DIFFER


def format_proven_sizes(selection: Any) -> str:
    flags = selection.ml_set["proven"]
    return "all" if flags.all() else f"{flags.sum()} of {len(flags)}"


def summarize_ratios(ratios: Sequence[float]) -> list[str]:
    if not ratios:
        return ["The peer is not installed."]
    mean = statistics.geometric_mean(ratios)
    return [f"Geometric mean {mean:.1f}x, minimum {min(ratios):.1f}x."]
