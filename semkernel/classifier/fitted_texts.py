"""Recognising the texts that a classifier was fitted on, without giving them away.

A plain digest of a short text, such as a PIN, falls to guessing. These are keyed with a secret that
stays in the user's cache folder, so whoever gets a saved classifier can confirm nothing.
"""

import contextlib
import hashlib
import hmac
import os
import secrets
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import TypeAdapter, ValidationError

from semkernel._utils.schema import first_fault
from semkernel._utils.splits import group_of
from semkernel.engine.core import Engine
from semkernel.errors import InputError

TRAINED_ON_FILE = "trained_on.json"  # in the folder of a model from `train` or `distil`
_KEY_OF_THIS_PROCESS = secrets.token_bytes(32)  # where none can be kept


@dataclass(frozen=True)
class FittedTexts:
    """Keyed digests of some texts."""

    key_name: str
    digests: list[str]

    @classmethod
    def of(cls, texts: Iterable[str]) -> Self:
        return cls.of_plain(plain_digest(group_of(text)) for text in texts)

    @classmethod
    def of_plain(cls, digests: Iterable[str]) -> Self:
        key = _key()
        return cls(_keyed(key, ""), sorted({_keyed(key, each) for each in digests}))

    def among(self, texts: Sequence[str]) -> list[bool] | None:
        """Tells of each text whether it is one of these; None if the key is another user's."""
        key, digests = _key(), set(self.digests)
        if _keyed(key, "") != self.key_name:
            return None
        # Earlier versions took a text just as it was written.
        forms = ((group_of(text), text) for text in texts)
        return [any(_keyed(key, plain_digest(x)) in digests for x in each) for each in forms]


def trained_on(engine: Engine, texts: Sequence[str]) -> set[int]:
    """Finds the rows that a model from `train` or `distil` knows by heart, as far as it can."""
    path = Path(engine.model_name or "", TRAINED_ON_FILE).expanduser()
    if not (engine.classes and engine.model_name and path.exists()):
        return set()
    try:
        known = TypeAdapter(FittedTexts).validate_json(path.read_bytes())
    except ValidationError as error:
        raise InputError(f"{path} is damaged: {first_fault(error)}") from None
    return {row for row, is_known in enumerate(known.among(texts) or ()) if is_known}


def plain_digest(text: str) -> str:
    return hashlib.sha256(text.strip().encode(errors="replace")).hexdigest()[:12]


def _keyed(key: bytes, message: str) -> str:
    return hmac.digest(key, message.encode(), "sha256").hex()[:12]


def _key() -> bytes:
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "semkernel")
        if not (path := folder / "key").exists():
            folder.mkdir(parents=True, exist_ok=True)
            # Only its owner can read a temporary file, and a link never replaces another's key.
            with tempfile.NamedTemporaryFile(dir=folder) as file:
                file.write(secrets.token_bytes(32))
                file.flush()
                with contextlib.suppress(FileExistsError):
                    os.link(file.name, path)
        return path.read_bytes()
    except (OSError, RuntimeError):  # a read-only cache, or no home
        return _KEY_OF_THIS_PROCESS
