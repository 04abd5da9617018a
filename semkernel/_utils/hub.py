"""Finding one file of a model, in its folder or on the Hub."""

import os

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError


def file_if_any(model_name: str, file: str) -> str | None:
    """Gives the path of a model's file; None if it has none, or if offline the cache has none."""
    if os.path.isdir(model_name):
        return path if os.path.isfile(path := os.path.join(model_name, file)) else None
    try:
        return hf_hub_download(model_name, file)
    except EntryNotFoundError:
        return None
