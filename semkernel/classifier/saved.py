"""The saved form of a classifier: versioned JSON."""

import dataclasses
import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from semkernel._utils.atomic import replacing

FORMAT, VERSION = "semkernel classifier", 2


@dataclass
class Saved:
    model: str | None
    labels: dict[str, list[str]]
    wordings: list[dict[str, Any]]
    open_prompt: dict[str, Any] | None
    multi_label: bool
    max_length: int
    prune: float
    method: str
    recipe: dict[str, Any]
    min_confidence: float | None
    chains: list[list[dict[str, Any]]]
    probe: dict[str, Any] | None
    fitted_on: list[str]
    # What `load` compares, to notice another model, prompt or set of labels.
    head_shape: list[int]
    head_sample: list[float]
    prompt_digest: str
    test_answer: list[float | None]

    def write(self, path: str | os.PathLike[str]) -> None:
        content = {"format": FORMAT, "version": VERSION} | dataclasses.asdict(self)
        text = json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False)
        with replacing(Path(path)) as file:
            file.write(text.encode() + b"\n")

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Saved":
        try:
            content = json.loads(Path(path).read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not a saved classifier: {error}") from error
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise ValueError(f"{path} is not a saved classifier")
        if content.get("version") == 1:
            content = _from_version_1(content)
        elif content.get("version") != VERSION:
            raise ValueError(
                f"{path} has format version {content.get('version')!r}, and this semkernel reads "
                f"up to {VERSION}; upgrade semkernel"
            )
        names = [field.name for field in dataclasses.fields(cls)]
        if missing := [name for name in names if name not in content]:
            raise ValueError(f"{path} is damaged: it lacks {missing[0]!r}")
        return cls(**{name: content[name] for name in names})


def _from_version_1(content: dict[str, Any]) -> dict[str, Any]:
    """It had one prompt, and called the test answer "probe". Its recipe reads as it is."""
    added: dict[str, Any] = {"open_prompt": None, "probe": None}
    if "wording" in content:
        added["wordings"] = [content["wording"]]
    if "probe" in content:
        added["test_answer"] = content["probe"]
    return content | added


def digest_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]
