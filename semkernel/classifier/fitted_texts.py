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

    def including(self, others: Iterable["FittedTexts | None"]) -> "FittedTexts":
        """Adds those of the others that have the same key."""
        alike = (each.digests for each in others if each and each.key_name == self.key_name)
        return FittedTexts(self.key_name, sorted(set(self.digests).union(*alike)))

    def among(self, texts: Sequence[str]) -> list[bool] | None:
        """Tells of each text whether it is one of these; None if the key is another user's."""
        key, digests = _key(), set(self.digests)
        if _keyed(key, "") != self.key_name:
            return None
        # Earlier versions took a text just as it was written.
        forms = ((group_of(text), text) for text in texts)
        return [any(_keyed(key, plain_digest(x)) in digests for x in each) for each in forms]


def training_texts(model: str | None) -> FittedTexts | None:
    """Reads what a model from `train` or `distil` has learnt from. None for any other."""
    if not (model and (path := Path(model, TRAINED_ON_FILE).expanduser()).exists()):
        return None
    try:
        return TypeAdapter(FittedTexts).validate_json(path.read_bytes())
    except ValidationError as error:
        raise InputError(f"{path} is damaged: {first_fault(error)}") from None


def trained_on(model: str | None, texts: Sequence[str]) -> set[int]:
    """Finds the rows that a model may know by heart, as far as this user can tell."""
    is_known = known.among(texts) if (known := training_texts(model)) else None
    return {row for row, found in enumerate(is_known or ()) if found}


def plain_digest(text: str) -> str:
    """Hashes a text without a key. A short text can be guessed from this."""
    return hashlib.sha256(text.strip().encode(errors="replace")).hexdigest()[:12]


def _keyed(key: bytes, message: str) -> str:
    return hmac.digest(key, message.encode(), "sha256").hex()[:12]


def _key() -> bytes:
    """Reads this user's secret key, and creates it at first use."""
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
