"""What every request passes before its route: who calls, the queue, and the size of its body.

It also notices a caller who leaves, and writes the log, which holds nothing that a caller sent.
"""

import asyncio
import ipaddress
import secrets
import sys
import time
import traceback
from collections.abc import Callable

from fastapi import FastAPI, HTTPException, Request
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from semkernel.serving.limits import MAX_BODY_BYTES, MAX_BODY_SECONDS, refusal, unprocessable
from semkernel.serving.listening import KEY_VARIABLE

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_OPEN_TO_ALL = {"/", "/health", "/docs", "/openapi.json"}
_TOO_LARGE = f"the body has over {MAX_BODY_BYTES:,} bytes; send fewer texts in each request"


class Gate:
    """ASGI middleware that admits, limits and logs each request to an app.

    Args:
        key: the bearer token that callers must send, if any.
        queue: the most requests that may be open, from their first byte to their answer.
        log: is given a line for each request.
    """

    def __init__(
        self, app: FastAPI, key: str | None, queue: int, log: Callable[[str], object]
    ) -> None:
        self._app, self._key, self._room, self._log = app, key, queue, log
        self._paths = {getattr(route, "path", None) for route in app.routes}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, reply, start = Request(scope, receive), _Responder(send), time.perf_counter()
        try:
            self._check_caller(request)
            if request.method == "POST":
                await self._queued(request, reply)
            else:
                await self._app(scope, receive, reply)
        except HTTPException as error:
            await refusal(error.status_code, error.detail, error.headers)(scope, receive, reply)
        except ClientDisconnect:
            pass
        except Exception as error:  # the app has answered 500. The message may quote a text.
            for line in "".join(traceback.format_tb(error.__traceback__)).splitlines():
                self._log(line)
            self._log(f"internal error: {type(error).__name__}")
        if scope["path"] != "/health":
            path = scope["path"] if scope["path"] in self._paths else "(another path)"
            took = 1000 * (time.perf_counter() - start)
            self._log(f"{reply.request_id} {path} {reply.status or 'abandoned'} {took:.0f} ms")

    def _check_caller(self, request: Request) -> None:
        """Refuses a caller without the key; or if there is none, one that names another host."""
        if self._key is None:
            # A web page could otherwise point a name of its own at loopback, and read the answers.
            if not _names_loopback(request.headers.get("host", "localhost")):
                raise HTTPException(403, f"call this server as localhost, or set {KEY_VARIABLE}")
        elif request.scope["path"] not in _OPEN_TO_ALL or request.method == "POST":
            scheme, _, token = request.headers.get("authorization", "").partition(" ")
            is_right = secrets.compare_digest(token.strip().encode(), self._key.encode())
            if not (is_right and scheme.lower() == "bearer"):
                detail = "send the server's key, as 'Authorization: Bearer KEY'"
                raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})

    async def _queued(self, request: Request, reply: "_Responder") -> None:
        if not self._room:
            raise HTTPException(429, "the queue is full; try again soon", {"Retry-After": "1"})
        self._room -= 1
        try:
            await self._until_left(request, await _body_of(request), reply)
        finally:
            self._room += 1

    async def _until_left(self, request: Request, body: bytes, reply: "_Responder") -> None:
        """Runs the route, and cancels it if the connection closes first."""
        unread: asyncio.Queue[Message] = asyncio.Queue()
        unread.put_nowait({"type": "http.request", "body": body})
        answering = asyncio.create_task(self._app(request.scope, unread.get, reply))
        leaving = asyncio.ensure_future(request.receive())  # all that can follow the body
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if reply.status or answering.done():
                await answering
        finally:
            answering.cancel()
            leaving.cancel()


class _Responder:
    """Sends a response, with an id by which to find it in the log."""

    def __init__(self, send: Send) -> None:
        self._send, self.request_id, self.status = send, secrets.token_hex(8), 0

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            named = b"x-typesafe-request-id", self.request_id.encode()  # where its SDK looks
            message["headers"] = [*message["headers"], named]
        await self._send(message)


async def _body_of(request: Request) -> bytes:
    """Reads a request's JSON body, within the limits on its size and time."""
    headers, body = request.headers, bytearray()
    if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise HTTPException(413, _TOO_LARGE)
    # No web page can send this type to another site unasked.
    if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise unprocessable("send JSON, with 'Content-Type: application/json'; images are not read")
    try:
        async with asyncio.timeout(MAX_BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise HTTPException(413, _TOO_LARGE)
    except TimeoutError:
        raise HTTPException(408, f"the body took over {MAX_BODY_SECONDS} s to arrive") from None
    return _decompressed(bytes(body), headers.get("content-encoding", "identity").lower())


def _decompressed(body: bytes, encoding: str) -> bytes:
    """Undoes zstd, which typesafe-sdk applies by default from Python 3.14 on."""
    if encoding == "identity":
        return body
    if encoding != "zstd":
        raise unprocessable("the only Content-Encoding that is read is zstd")
    try:
        body = zstd.ZstdDecompressor().decompress(body, MAX_BODY_BYTES + 1)
    except zstd.ZstdError as error:
        raise unprocessable(error) from None
    if len(body) > MAX_BODY_BYTES:
        raise HTTPException(413, _TOO_LARGE)
    return body


def _names_loopback(host: str) -> bool:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    try:
        return name.lower() == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
