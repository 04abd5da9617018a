"""Turning a stream of texts into a stream of results, here or on Ray, and counting them."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from semkernel._utils.iteration import chunks
from semkernel.cli import terminal
from semkernel.cli.display import Cells
from semkernel.cli.labellers import Labeller
from semkernel.engine import legibility
from semkernel.errors import SemkernelWarning, ServerError
from semkernel.files.texts import Texts
from semkernel.scoring.label_mass import LOW_LABEL_MASS, low_mass_message

_BATCHES_IN_A_BLOCK = 8  # enough to group rows by length, few enough to lose little in a crash
_MOST_FAILURES = 100


def here(labeller: Labeller, texts: Iterable[str], total: int, done: int) -> Iterator[list[Cells]]:
    """Labels texts in this process, a block at a time."""
    size = _BATCHES_IN_A_BLOCK * labeller.loaded.engine.source.batch_size
    with terminal.progress(total, done) as advance:
        for block in chunks(texts, size):
            yield labeller.cells(block, advance)


def on_ray(
    labeller: Labeller,
    texts: Iterable[str],
    total: int,
    done: int,
    *,
    address: str,
    workers: int | None,
    wants_gpus: bool,
) -> Iterator[list[Cells]]:
    """Labels texts on Ray's workers, a block at a time and in order."""
    from semkernel.cli import ray_driver

    with ray_driver.connected(address), terminal.progress(total, done) as advance:
        for block in ray_driver.label_in_order(texts, labeller, workers, wants_gpus):
            advance(len(block))
            yield block


def unless_all_fail(blocks: Iterable[list[Cells]]) -> Iterator[list[Cells]]:
    """Holds a run's first rows back until the server answers one, and raises if it does not."""
    from semkernel.engine.predictions import Note

    blocks, first, n_failed = iter(blocks), [], 0
    for block in blocks:
        first += block
        n_failed += sum(Note.FAILED in (record[-1] or "") for record in block)
        if not n_failed or any(cell is not None for record in block for cell in record[:-1]):
            break
        if n_failed >= _MOST_FAILURES:
            raise ServerError(f"the server answered none of the first {n_failed:,} rows")
    else:
        if n_failed:
            raise ServerError(f"the server answered none of the {n_failed:,} rows")
    yield first
    yield from blocks


def with_problems(texts: Texts, records: Iterable[Cells]) -> Iterator[Cells]:
    """Notes what was wrong with each unreadable row, which was sent as an empty text."""
    for problem, record in zip(texts.problems(), records, strict=True):
        yield [*record[:-1], f"unreadable: {problem}"] if problem else record


class Summary:
    """Counts the rows and their notes as they pass, for the line that ends a run."""

    def __init__(self, columns: Iterable[str]) -> None:
        self._mass_at = list(columns).index("label_mass")
        self._notes: Counter[str] = Counter()
        self._n_rows, self._n_scored, self._label_mass = 0, 0, 0.0
        self._n_low, self._low_mass = 0, 0.0

    def counting(self, records: Iterable[Cells]) -> Iterator[Cells]:
        for record in records:
            label_mass, note = record[self._mass_at], record[-1]
            self._n_rows += 1
            self._notes.update(note.partition(":")[0].split(", ") if note else ())
            if label_mass is not None:
                self._n_scored += 1
                self._label_mass += label_mass
                if label_mass < LOW_LABEL_MASS:
                    self._n_low += 1
                    self._low_mass += label_mass
            yield record

    def report(self, output: Path | None, is_users_prompt: bool) -> None:
        from semkernel.engine.predictions import Note

        parts = [f"{self._n_rows:,} rows" + (f" written to {output}" if output else "")]
        parts += [f"{note}: {count:,}" for note, count in self._notes.items()]
        mean = self._label_mass / max(self._n_scored, 1)
        is_telling = self._n_scored and mean != 1  # a trained classifier has nothing but labels
        terminal.say("; ".join(parts + [f"mean label mass {mean:.2f}"] * bool(is_telling)))
        if self._notes[Note.ILLEGIBLE]:
            terminal.say(
                f"The model has no tokens for most of {self._notes[Note.ILLEGIBLE]:,} texts, so "
                f"they have no prediction; with --model, {legibility.HINT}"
            )
        if self._n_low:
            where = f"{self._n_low:,} of {self._n_rows:,} rows (see their notes)"
            message = low_mass_message(self._low_mass / self._n_low, where, is_users_prompt)
            warnings.warn(message, SemkernelWarning, stacklevel=2)
