"""Talking to a person. Users' text is never markup, and never an escape code."""

import contextlib
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence

from semkernel._utils.progress import Progress

# Control characters, halves of surrogate pairs, and the marks that reverse a line.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")
_LOG_EVERY_SECONDS = 10


def printable(text: object) -> str:
    """Escapes the characters by which a text could take control of a terminal."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def say(message: str) -> None:
    """Prints a line to standard error, which leaves standard output to the results."""
    print(printable(message), file=sys.stderr, flush=True)


def show_prompts(prompts: Sequence[str]) -> None:
    for number, prompt in enumerate(prompts, 1):
        if len(prompts) > 1:
            print("\n" * (number > 1) + f"--- prompt {number} of {len(prompts)} ---")
        print(*map(printable, prompt.split("\n")), sep="\n")


def show_table(
    header: Sequence[str] | None,
    rows: Iterable[Sequence[object]],
    widths: Sequence[int] | None = None,
) -> None:
    """Prints a table. With `widths`, tables printed one after another line up."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, show_header=header is not None, pad_edge=False)
    for i, name in enumerate(header or [""] * len(widths or ())):
        table.add_column(Text(printable(name)), width=widths and widths[i], overflow="fold")  # type: ignore[arg-type]
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 200).print(table)


@contextlib.contextmanager
def progress(total: int, done: int = 0, unit: str = "rows") -> Iterator[Progress]:
    """A bar on a terminal, and otherwise a line now and then. Both go to standard error."""
    if not sys.stderr.isatty():
        yield _Log(total, done, unit).advance
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, TimeRemainingColumn
    from rich.progress import Progress as Bars

    columns = BarColumn(), MofNCompleteColumn(), unit, TimeRemainingColumn()
    console = Console(stderr=True)
    with Bars(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        speed_estimate_period=300,
    ) as bar:
        task = bar.add_task("", total=total, completed=done)
        yield lambda n: bar.advance(task, n)


@contextlib.contextmanager
def progress_of_learning(n_rows: int, what: str = "the fit") -> Iterator[tuple[Progress, ...]]:
    """Shows the rows that the model has read, and then in their place the share that is fitted."""
    with contextlib.ExitStack() as stack:
        bars = [stack.enter_context(progress(n_rows))]

        def step(share: float) -> None:
            if len(bars) == 1:
                stack.close()
                bars.append(stack.enter_context(progress(100, unit=f"percent of {what}")))
            bars[1](100 * share)

        yield bars[0], step


def hide_weight_bars() -> None:
    """Hides transformers' progress bars. The Hub's, for downloads, stay."""
    from transformers.utils import logging

    logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))


class _Log:
    """Reports progress as a line now and then, where there is no terminal for a bar."""

    def __init__(self, total: int, done: float, unit: str) -> None:
        self._total, self._done, self._unit, self._last = total, done, unit, time.monotonic()

    def advance(self, n: float) -> None:
        self._done += n
        if time.monotonic() - self._last > _LOG_EVERY_SECONDS:
            self._last = time.monotonic()
            say(f"{self._done:,.0f} of {self._total:,} {self._unit}")
