"""The results of an unfinished run, kept beside its output so that it can be resumed.

The first line says what the run was; each further line holds one row's results. The output is
made from the input and the journal at the very end, so it is never seen half written.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from semkernel.errors import InputError

VERSION = 1
_COMPLETE = b'"complete"\n'


def digest_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def path_for(output: Path) -> Path:
    return output.with_name(output.name + ".partial")


def unfinished(output: Path) -> InputError:
    return InputError(f"{output} is unfinished: --resume goes on, --overwrite starts again")


def was_being_published(output: Path) -> bool:
    """Whether a run stopped after its last row, so that outputs which exist are its own."""
    with contextlib.suppress(OSError), path_for(output).open("rb") as file:
        file.seek(-len(_COMPLETE), os.SEEK_END)
        return file.read() == _COMPLETE
    return False


class Journal:
    """An open file of results, to which a run appends block by block."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.n_rows = self._header_bytes = 0

    def holds_results(self) -> bool:
        """Asks the file, which is ahead of `n_rows` if an append was interrupted."""
        return os.fstat(self._file.fileno()).st_size > self._header_bytes

    def append(self, records: Sequence[list[Any]]) -> None:
        self._write(records)
        self.n_rows += len(records)

    def mark_complete(self) -> None:
        self._write([json.loads(_COMPLETE)])

    def records(self) -> Iterator[list[Any]]:
        self._file.seek(0)
        self._file.readline()
        return map(json.loads, islice(self._file, self.n_rows))

    def start(self, run: dict[str, Any]) -> None:
        self._file.truncate(0)
        self._write([run])
        self._header_bytes = os.fstat(self._file.fileno()).st_size

    def resume(self, run: dict[str, Any]) -> None:
        """Goes on from the last whole row, if the file is of this same run."""
        self._file.seek(0)
        header = self._file.readline()
        if not header.endswith(b"\n"):
            return self.start(run)
        earlier = _parsed(header)
        if not isinstance(earlier, dict):
            raise InputError(f"{self._file.name} is not a journal; --overwrite starts again")
        if changed := [key for key, value in run.items() if earlier.get(key) != value]:
            raise InputError(
                f"cannot resume, as these have changed: {', '.join(changed)}; "
                "--overwrite without --resume starts again"
            )
        end = self._header_bytes = len(header)
        for line in self._file:
            if not line.endswith(b"\n") or not isinstance(_parsed(line), list):
                break  # cut short by a kill or a full disk
            end, self.n_rows = end + len(line), self.n_rows + 1
        self._file.truncate(end)

    def _write(self, values: Sequence[Any]) -> None:
        self._file.write("".join(json.dumps(value) + "\n" for value in values).encode())
        self._file.flush()
        os.fsync(self._file.fileno())


@contextlib.contextmanager
def open_journal(
    output: Path, run: dict[str, Any], resume: bool, overwrite: bool
) -> Iterator[Journal]:
    """Opens and locks an output's journal.

    It is removed on success, and on a failure before any row was done.
    """
    path, run = path_for(output), json.loads(json.dumps(run | {"journal version": VERSION}))
    existed = path.exists()
    # Windows cannot remove a file that is open.
    with contextlib.ExitStack() as once_closed, path.open("a+b") as file:
        _lock(file, output)
        if existed and not (resume or overwrite):
            raise unfinished(output)
        journal = Journal(file)
        journal.resume(run) if resume else journal.start(run)
        try:
            yield journal
        except BaseException:
            if not journal.holds_results():
                once_closed.callback(path.unlink, missing_ok=True)
            raise
        once_closed.callback(path.unlink, missing_ok=True)


def _lock(file: BinaryIO, output: Path) -> None:
    from filelock import lock_descriptor  # `--help` need not wait for it

    with contextlib.suppress(OSError):  # a file system without locks
        if not lock_descriptor(file.fileno(), blocking=False):
            raise InputError(f"another process is writing {output}")


def _parsed(line: bytes) -> Any:
    try:
        return json.loads(line)
    except ValueError:
        return None
