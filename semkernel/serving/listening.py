"""Opening the port, and running uvicorn on it until a signal."""

import ipaddress
import os
import signal
import socket
from typing import Any

import uvicorn

from semkernel.errors import InputError

KEY_VARIABLE = "SEMKERNEL_SERVE_KEY"  # a flag would show in the list of processes
_SHORTEST_KEY = 16
_IDLE_SECONDS = 75  # longer than clients keep a connection, or one could close as they reuse it


def key_of_environment() -> str | None:
    """Reads the key that callers must send, if one is set, and refuses a weak one."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    is_usable = len(key) >= _SHORTEST_KEY and all("!" <= character <= "~" for character in key)
    if key and not is_usable:
        raise InputError(
            f"{KEY_VARIABLE} needs {_SHORTEST_KEY} characters or more, in ASCII and without spaces"
        )
    return key or None


def listen(host: str, port: int, has_key: bool) -> socket.socket:
    """Opens the port. Any address but loopback needs a key."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (has_key or ipaddress.ip_address(address[0]).is_loopback):
            raise InputError(
                f"other machines could reach {host}, so callers need a key: set {KEY_VARIABLE}"
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise InputError(f"cannot listen on {host!r}, port {port}: {cause}") from error
    # Or each response's body would wait 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def server_for(app: Any) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        access_log=False,  # its lines hold the query, and so whatever a caller put there
        log_level="warning",
        timeout_keep_alive=_IDLE_SECONDS,
    )
    return uvicorn.Server(config)


def stop_on_sigterm(server: uvicorn.Server) -> None:
    """Makes SIGTERM a clean exit. uvicorn finishes the open requests, then raises it again."""
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
