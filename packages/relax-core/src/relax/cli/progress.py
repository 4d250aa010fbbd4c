"""A line on the terminal that says what is going on, and vanishes when the work is done."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from relax.ir import IRModule
from relax.transform import PassContext, PassInfo, PassInstrument

Update = Callable[[str], None]


@contextmanager
def activity(title: str, *, animated: bool = True) -> Iterator[Update]:
    """Show `title` during the block, and give a function that puts a detail after it.

    Animation takes a thread. Without it the line is redrawn only by that function, so timings stay clean.
    """
    if not sys.stderr.isatty():
        yield lambda detail: None
        return
    with Progress(
        SpinnerColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=Console(stderr=True),
        transient=True,
        auto_refresh=animated,
        redirect_stdout=False,
    ) as display:
        task = display.add_task(title, total=None)
        yield lambda detail: display.update(task, description=f"{title}: {detail}", refresh=True)


class _PassNames(PassInstrument):
    def __init__(self, update: Update) -> None:
        self._update = update

    def run_before_pass(self, mod: IRModule, info: PassInfo) -> None:
        self._update(info.name)

    def run_after_pass(self, mod: IRModule, info: PassInfo) -> None:
        self._update(f"{info.name} done")


@contextmanager
def compiling(name: str) -> Iterator[None]:
    """Show which pass is running while the block compiles the model of this name."""
    with activity(f"Compiling {name}") as update, PassContext(instruments=[_PassNames(update)]):
        yield
