"""HTTP to an OpenAI-compatible server: every wait is bounded, and the key is never shown."""

import email.utils
import ipaddress
import itertools
import json
import math
import os
import queue
import random
import re
import threading
import time
import warnings
from typing import Any, NamedTuple, TypeVar

import httpx2
from pydantic import BaseModel, ValidationError

from semkernel._utils.schema import first_fault
from semkernel.errors import InputError, SemkernelWarning, ServerError

KEY_VARIABLE = "SEMKERNEL_API_KEY"
RETRIES, RETRIED_TIME_OUTS = 5, 2
FIRST_PAUSE = 0.25  # seconds; it doubles with each retry
_QUIET_PAUSE = 5  # a longer one that the server asks for is announced
_LARGEST_REPLY = 64 << 20

Schema = TypeVar("Schema", bound=BaseModel)


class Refusal(ServerError):
    """The server answered, but not with 200."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class _Reply(NamedTuple):
    status: int
    retry_after: str
    content: bytes


class Client:
    """Sends requests to one server, and checks each reply against a schema."""

    def __init__(self, url: str, timeout: float, concurrency: int) -> None:
        try:
            parts = httpx2.URL(url)
        except httpx2.InvalidURL as error:
            raise InputError(f"server is not a valid URL: {error}") from None
        if parts.userinfo or parts.query:
            raise InputError(f"the server's URL must hold no credentials; set {KEY_VARIABLE}")
        if parts.scheme not in ("http", "https") or not parts.host or (parts.port or 0) > 65535:
            raise InputError(f"server must be a URL such as http://localhost:8000, got {url!r}")
        if not timeout > 0:
            raise InputError(f"timeout must be a positive number of seconds, got {timeout}")
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} holds characters that no key has")

        given = url.rstrip("/")
        # Where the API may be: other clients take a base URL as it is, and a server's root has /v1.
        self.bases = [given] if given.endswith("/v1") else [f"{given}/v1", given]
        if re.search(r"/v\d", parts.path):
            self.bases.reverse()
        self._url, self.concurrency, self._timeout = url, concurrency, min(timeout, 1e6)
        # It follows no redirect, which would take users' texts to a host that they did not name.
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=concurrency)
        # With a transport of its own it takes no proxy, which would be sent the key and the texts.
        direct = httpx2.HTTPTransport(limits=limits) if _is_this_machine(parts.host) else None
        try:
            self._http = httpx2.Client(
                headers=headers, timeout=self._timeout, limits=limits, transport=direct
            )
        except (ValueError, httpx2.InvalidURL):  # the message may hold a proxy's password
            raise InputError("HTTP_PROXY, HTTPS_PROXY or ALL_PROXY is not a proxy's URL") from None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles it without the key, which is read from the environment again."""
        return Client, (self._url, self._timeout, self.concurrency)

    def request(self, url: str, schema: type[Schema], body: Any = None) -> Schema:
        """Sends a GET, or with a `body` a POST, and parses the reply as `schema`."""
        reply = self._with_retries(url, body)
        try:
            return schema.model_validate_json(reply.content, strict=True)
        except ValidationError as error:
            is_json = error.errors()[0]["type"] != "json_invalid"
            fault = f"an unexpected reply ({self.excerpt(first_fault(error))})"
            sent = fault if is_json else "no JSON but"
            raise ServerError(f"{url} sent {sent}: {self.excerpt(reply.content)}") from None

    def excerpt(self, content: object) -> str:
        """Shortens what a server said for a message, and masks the key, which some repeat."""
        text = content.decode(errors="replace") if isinstance(content, bytes) else str(content)
        for key in filter(None, (self._key, json.dumps(self._key)[1:-1])):
            text = text.replace(key, "<key>")
        return " ".join(text[:1000].split())[:300] or "an empty reply"

    def _with_retries(self, url: str, body: Any) -> _Reply:
        """Sends a request until it succeeds, with pauses that add up to the time-out at most.

        Our POSTs change nothing, so any may be sent again.
        """
        time_outs, patience = 0, self._timeout
        for attempt in itertools.count():
            asked = None
            try:
                reply = self._within_the_time_out(url, body)
            except (TimeoutError, httpx2.TimeoutException):
                failure = ServerError(f"no whole reply from {url} in {self._timeout:g} s")
                if (time_outs := time_outs + 1) > RETRIED_TIME_OUTS:
                    break
                warnings.warn(f"{failure}; asking again", SemkernelWarning, stacklevel=1)
            except httpx2.HTTPError as error:
                failure = ServerError(f"no reply from {url}: {self.excerpt(error)}")
            else:
                if reply.status == 200:
                    return reply
                failure, asked = self._refusal(url, reply), _seconds_in(reply.retry_after)
                if reply.status not in (408, 429) and reply.status < 500:
                    break

            pause = FIRST_PAUSE * 2**attempt * random.uniform(1, 1.5) if asked is None else asked
            if asked and asked > patience:
                wait = f"it asks to wait {asked:,.0f} s, and timeout is {self._timeout:g} s"
                raise Refusal(f"{failure}; {wait}", reply.status)
            if attempt == RETRIES:
                break
            if asked and asked > _QUIET_PAUSE:
                warnings.warn(f"{url} asks to wait {asked:.0f} s", SemkernelWarning, stacklevel=1)
            time.sleep(pause := min(pause, patience))
            patience -= pause
        raise failure

    def _within_the_time_out(self, url: str, body: Any) -> _Reply:
        """Sends a request, and gives up if the whole reply has not come in time.

        It runs on a thread, since a socket's time-out starts anew with each byte that drips in.
        """
        outcome: queue.SimpleQueue[_Reply | Exception] = queue.SimpleQueue()

        def send() -> None:
            try:
                outcome.put(self._send(url, body))
            except Exception as error:  # raised again below
                outcome.put(error)

        threading.Thread(target=send, daemon=True).start()
        try:
            found = outcome.get(timeout=self._timeout)
        except queue.Empty:
            raise TimeoutError from None
        if isinstance(found, Exception):
            raise found
        return found

    def _send(self, url: str, body: Any) -> _Reply:
        deadline, content = time.monotonic() + self._timeout, bytearray()
        with self._http.stream("GET" if body is None else "POST", url, json=body) as reply:
            for chunk in reply.iter_bytes():
                content += chunk
                if time.monotonic() > deadline:
                    raise TimeoutError
                if len(content) > _LARGEST_REPLY:
                    raise ServerError(f"{url} sent over {_LARGEST_REPLY >> 20} MB")
            return _Reply(reply.status_code, reply.headers.get("Retry-After", ""), bytes(content))

    def _refusal(self, url: str, reply: _Reply) -> Refusal:
        hint = f"; set {KEY_VARIABLE} to a key that it accepts" * (reply.status in (401, 403))
        message = f"{url} answered {reply.status}: {self.excerpt(reply.content)}{hint}"
        return Refusal(message, reply.status)


def _is_this_machine(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host.removeprefix("::ffff:"))
    except ValueError:
        return bool(re.fullmatch(r"(.*\.)?localhost\.?|127\.[\d.]+", host))
    return address.is_loopback or address.is_unspecified


def _seconds_in(retry_after: str) -> float | None:
    """Reads a Retry-After header, which holds a number of seconds or a date."""
    try:
        seconds = float(retry_after)
    except ValueError:
        date = email.utils.parsedate_tz(retry_after)
        return (
            None
            if date is None or date[0] > 9999
            else max(0, email.utils.mktime_tz(date) - time.time())
        )
    return None if math.isnan(seconds) else max(0, seconds)
