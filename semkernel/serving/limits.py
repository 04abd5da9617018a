"""How much one request may ask, and how a request is refused."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import HTTPException
from fastapi.responses import JSONResponse

MAX_BODY_BYTES = 2_000_000
MAX_BODY_SECONDS = 30
MAX_TEXTS = 1000
MAX_CHARACTERS = 100_000  # in a text or a state, which is then cut to the model's context
MAX_QUESTIONS = 64
MAX_OPTIONS = 512  # over a request's questions. Each new one costs a forward pass.


class AsciiResponse(JSONResponse):
    """JSON that can echo any name. UTF-8 has no bytes for half an emoji, and JSON allows one."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content, allow_nan=False, separators=(",", ":")).encode()


def unprocessable(message: object, *place: str | int) -> HTTPException:
    """Gives a 422 in the shape of FastAPI's own, which is System One's too."""
    fault = {"loc": ["body", *place], "msg": str(message), "type": "value_error"}
    return HTTPException(422, [fault])


def refusal(status: int, detail: Any, headers: Mapping[str, str] | None = None) -> AsciiResponse:
    return AsciiResponse({"detail": detail}, status, headers)
