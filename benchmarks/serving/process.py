"""Running `semkernel serve` as a process of its own, on loopback."""

import contextlib
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def served(*options: object) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    """Gives its URL once it listens, and the process."""
    command = [sys.executable, "-m", "semkernel", "serve", "--port", "0", *map(str, options)]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while not (
                url := re.search(r"Listening on (\S+),", said := Path(log.name).read_text())
            ):
                if process.poll() is not None:
                    raise RuntimeError(said)
                time.sleep(0.05)
            yield url[1], process
        finally:
            process.kill()
