"""The bytes that each token writes, for running all tokens through an automaton at once."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from semkernel.scoring.text import token_texts

# GPT-2's notation shows a printable byte as itself, and numbers the others from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + i): byte for i, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}


def token_bytes(tokenizer: Any, vocab: int) -> list[bytes]:
    """Gives what each of the head's tokens adds to a text."""

    def bytes_of(token: int, text: str) -> bytes:
        if "\ufffd" in text:  # part of a character, in SentencePiece's or in GPT-2's notation
            name = tokenizer.convert_ids_to_tokens(token)
            if fallback := re.fullmatch(r"<0x(..)>", name):
                return bytes.fromhex(fallback[1])
            if set(name) <= _BYTE_OF.keys():
                return bytes(map(_BYTE_OF.__getitem__, name))
        return text.encode()

    pieces = [bytes_of(*each) for each in enumerate(token_texts(tokenizer, vocab))]
    return pieces + [b""] * (vocab - len(pieces))


def byte_columns(pieces: Sequence[bytes]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each offset, gives the tokens that reach it, and their bytes there `[n, 1]`."""
    lengths = np.array([len(piece) for piece in pieces])
    data, starts = np.frombuffer(b"".join(pieces), np.uint8), lengths.cumsum() - lengths
    for offset in range(lengths.max()):
        longer = np.flatnonzero(lengths > offset)
        yield longer, data[starts[longer] + offset, None]
