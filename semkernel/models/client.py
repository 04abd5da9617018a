"""HTTP to an OpenAI-compatible server: retries, time-outs, and a key that is never shown."""

import json
import os
from typing import Any

import urllib3

from semkernel.errors import ServerError

KEY_VARIABLE = "SEMKERNEL_API_KEY"
RETRIES = urllib3.Retry(
    total=5,
    read=2,
    backoff_factor=0.5,
    backoff_jitter=0.25,
    status_forcelist=(408, 429, *range(500, 600)),
    allowed_methods=None,  # our POSTs change nothing
    raise_on_status=False,
)


class Client:
    def __init__(self, url: str, timeout: float, concurrency: int) -> None:
        parts = urllib3.util.parse_url(url)
        if parts.auth or parts.query:
            raise ValueError(f"the server's URL must hold no credentials; set {KEY_VARIABLE}")
        if parts.scheme not in ("http", "https") or not parts.host:
            raise ValueError(f"server must be a URL such as http://localhost:8000, got {url!r}")
        if not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, got {timeout}")
        self.url, self.concurrency = url.rstrip("/").removesuffix("/v1"), concurrency
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise ValueError(f"{KEY_VARIABLE} holds characters that no key has")
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._pool = urllib3.PoolManager(
            headers=headers, timeout=timeout, retries=RETRIES, maxsize=concurrency
        )

    def request(self, path: str, body: dict[str, Any] | None = None) -> Any:
        url, method = f"{self.url}/v1/{path}", "GET" if body is None else "POST"
        try:
            # A redirect would take users' texts to a host that they did not name.
            reply = self._pool.request(method, url, json=body, redirect=False)
        except urllib3.exceptions.HTTPError as error:
            cause = self.excerpt(getattr(error, "reason", error))
            raise ServerError(f"no reply from {url}: {cause}") from None
        text = reply.data.decode(errors="replace")
        if reply.status != 200:
            hint = f"; set {KEY_VARIABLE} to a key that it accepts" * (reply.status in (401, 403))
            raise ServerError(f"{url} answered {reply.status}: {self.excerpt(text)}{hint}")
        try:
            return json.loads(text)
        except ValueError:
            raise ServerError(f"{url} sent no JSON but: {self.excerpt(text)}") from None

    def excerpt(self, content: object) -> str:
        """What a server said, fit for a message. Some repeat the key in their errors."""
        text = str(content).replace(self._key, "<key>") if self._key else str(content)
        return " ".join(text.split())[:300] or "an empty reply"
