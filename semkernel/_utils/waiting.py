"""Saying why a call takes long."""

import contextlib
import logging
import threading
from collections.abc import Iterator

_PATIENCE_SECONDS = 2.0


@contextlib.contextmanager
def explained(message: str) -> Iterator[None]:
    """Logs a warning, which Python prints by default, once the block has taken some seconds."""
    timer = threading.Timer(_PATIENCE_SECONDS, logging.getLogger("semkernel").warning, [message])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
