"""From a name, a folder or a loaded model to a source of evidence and a tokenizer."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from semkernel._utils import extras
from semkernel._utils.hub import file_if_any
from semkernel.errors import InputError
from semkernel.models import adapters
from semkernel.models.classes import Classes
from semkernel.models.classification import ClassificationModel
from semkernel.models.forward import unwrapped
from semkernel.models.local import LocalModel
from semkernel.models.options import ModelOptions
from semkernel.models.output_head import check_generates, widen_head
from semkernel.models.source import Source

_DEFAULT_CONTEXT = 2048
_AUTO_CLASSES = (
    ("AutoModelForCausalLM", "MODEL_FOR_CAUSAL_LM_MAPPING"),
    ("AutoModelForImageTextToText", "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING"),
    ("AutoModelForSeq2SeqLM", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING"),
)
_MODEL_FILE = re.compile(
    r".*\.(safetensors|bin|gguf|model|jinja|py)|merges\.txt|"
    r"(.*config|.*\.index|tokenizer|vocab|.*tokens.*)\.json"
)
_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def name_of(model: Any) -> str | None:
    """Gives a model's name or folder, as it was given."""
    if not isinstance(model, (str, os.PathLike, torch.nn.Module)):
        raise TypeError(f"model must be a name, a folder or a transformers model, got {model!r}")
    if isinstance(model, torch.nn.Module):
        model = getattr(model, "name_or_path", "")
    return os.fspath(model) or None


def files_of(name: str) -> list[tuple[str, int, float]]:
    """Lists the name, size and time of each file of a model in a folder, and of its base."""
    folder, found = Path(name).expanduser(), []
    for path in sorted(folder.iterdir()) if folder.is_dir() else ():
        if _MODEL_FILE.fullmatch(path.name):
            found.append((path.name, path.stat().st_size, path.stat().st_mtime))
    base = adapters.base_of(str(folder)) if found else None
    return found + (files_of(base) if base and base != name else [])


def classes_of(model: Any, options: ModelOptions) -> Classes | None:
    """Reads a text-classification model's labels, without its weights. None for any other model."""
    if options.server is not None:
        return None
    if isinstance(model, torch.nn.Module):
        inner = unwrapped(model)
        kinds = [each.__name__ for each in type(inner).__mro__]
        return Classes.of(getattr(inner, "config", None), kinds, "the model")
    name = os.path.expanduser(name_of(model) or "")
    try:
        config = load_config(name, options.trust_remote_code)
    except InputError:  # it may be an adapter, and else loading it says what is wrong
        return None
    return Classes.of(config, config.architectures or (), repr(name))


def check_exists(model: Any, trust_remote_code: bool) -> None:
    """Refuses a name under which there is neither a model nor an adapter."""
    if not isinstance(model, torch.nn.Module):
        name = os.path.expanduser(model)
        load_config(adapters.base_of(name) or name, trust_remote_code)


def source_for(model: Any, options: ModelOptions, k: int | None, classifies: bool) -> Source:
    """Loads a named model, wraps a loaded one, or connects to a server for its top `k` tokens."""
    name, trust = os.path.expanduser(name_of(model) or ""), options.trust_remote_code
    if options.server is not None:
        extras.require("server", "a model behind a server")
        from semkernel.models.server.client import Client
        from semkernel.models.server.source import ServedModel

        if isinstance(model, torch.nn.Module):
            raise TypeError("with server=, model must be a name or a folder")
        if k is None:
            raise InputError("a server gives only its top tokens, so k cannot be None")
        client = Client(options.server, options.timeout, options.batch_size or 8)
        outline, tokenizer = outline_of(name, trust), tokenizer_for(name, None, trust)
        return ServedModel(client, name, options.server_model, outline, tokenizer, k)
    kind, load = (ClassificationModel, load_classifier) if classifies else (LocalModel, load_model)
    if not isinstance(model, torch.nn.Module):
        loaded = load(name, options.device, options.dtype, trust)
        return kind(loaded, options.batch_size, is_fixed=True)
    if options.device is not None or options.dtype is not None:
        raise InputError(
            "device and dtype are for a model given by name; move a loaded one yourself"
        )
    return kind(model, options.batch_size, is_fixed=False)


def outline_of(name: str, trust_remote_code: bool = False) -> Any:
    """Builds a served model on the meta device: its structure, without its weights."""
    config = load_config(name, trust_remote_code)
    if config.is_encoder_decoder:
        raise InputError(f"{name!r} is an encoder-decoder; a server needs a causal model")
    check_generates(config.architectures or (), repr(name))
    with torch.device("meta"):
        return auto_class(config, name).from_config(config, trust_remote_code=trust_remote_code)


def load_model(name: str, device: Any, dtype: Any, trust_remote_code: bool) -> Any:
    """Loads a language model or an adapter by name, in eval mode, on its device."""
    device, dtype = checked_device(device), _checked_dtype(dtype)
    if dtype is None:  # float16 overflows in many models, and CPUs are slow at both half types
        has_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
        dtype = torch.bfloat16 if has_bfloat16 else torch.float32
    if base := adapters.base_of(name):
        model = _load_whole(base, device, dtype, trust_remote_code)
        with reporting_failure(f"the adapter {name!r}"):
            return adapters.attached(model, name).eval()
    return _load_whole(name, device, dtype, trust_remote_code)


def load_classifier(name: str, device: Any, dtype: Any, trust_remote_code: bool) -> Any:
    """Loads a text-classification model; on a GPU by default in the type that it was saved in."""
    device = checked_device(device)
    dtype = _checked_dtype(dtype) or (torch.float32 if device.type == "cpu" else "auto")
    kind = transformers.AutoModelForSequenceClassification
    model = _with_all_weights(kind, name, dtype, trust_remote_code, "a trained classifier")
    return model.to(device).eval()


def _checked_dtype(dtype: Any) -> Any:
    if (dtype := _DTYPES.get(dtype, dtype)) not in (None, *_DTYPES.values()):
        raise InputError(f"dtype must be one of {', '.join(_DTYPES)}, got {dtype!r}")
    return dtype


def _load_whole(name: str, device: torch.device, dtype: Any, trust_remote_code: bool) -> Any:
    config = load_config(name, trust_remote_code)
    check_generates(config.architectures or (), repr(name))
    kind, wanted = auto_class(config, name), "a language model that generates text"
    widen_head(model := _with_all_weights(kind, name, dtype, trust_remote_code, wanted))
    return model.to(device).eval()


def _with_all_weights(kind: Any, name: str, dtype: Any, trust: bool, wanted: str) -> Any:
    """Loads a model, and refuses it if transformers had to draw some weights at random."""
    with reporting_failure(f"the model {name!r}"):
        model, report = kind.from_pretrained(
            name, dtype=dtype, trust_remote_code=trust, output_loading_info=True
        )
    if missing := report["missing_keys"]:
        raise InputError(f"{name!r} is not {wanted}: its checkpoint lacks {min(missing)}")
    return model


def auto_class(config: Any, name: str) -> Any:
    """Finds the transformers class that loads this kind of model to generate text."""
    for kind, known in _AUTO_CLASSES[-1:] if config.is_encoder_decoder else _AUTO_CLASSES:
        if type(config) in getattr(transformers, known) or kind in getattr(config, "auto_map", ()):
            return getattr(transformers, kind)
    raise InputError(
        f"{name!r} is not a language model that generates text, but a {config.model_type} model"
    )


def load_config(name: str, trust_remote_code: bool) -> Any:
    """Loads a model's config, or says in one line why it cannot."""
    try:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:  # the Hub's client raises many types
        cause = str(error).strip().partition("\n")[0]
        if "trust_remote_code" in str(error):
            cause = "it runs code of its own; allow that with trust_remote_code, if you trust it"
        elif os.path.isfile(name):
            cause = "it is a file; a saved classifier goes to --classifier, or to Classifier.load"
        elif not os.path.isdir(name):
            cause = f"it is neither a folder nor a model that the Hub would serve ({cause})"
        raise InputError(f"cannot load the model {name!r}: {cause}") from error


def tokenizer_for(name: str | None, given: Any, trust_remote_code: bool) -> Any:
    """Gives the tokenizer that was given or named; by default the model's, or its base's."""
    if given is not None and not isinstance(given, (str, os.PathLike)):
        return given
    if not (given or name):
        raise InputError("the model has no name to find its tokenizer by: pass tokenizer=")
    loader, name = transformers.AutoTokenizer, os.path.expanduser(given or name or "")
    with reporting_failure(f"the tokenizer of {name!r}"):
        if (base := adapters.base_of(name)) and not file_if_any(name, "tokenizer_config.json"):
            name = base
        return loader.from_pretrained(name, trust_remote_code=trust_remote_code)


def context_length(source: Source, wanted: int | None) -> int:
    """Gives the most tokens in a prompt: the user's limit, within the model's own."""
    if source.context:
        return min(source.context, wanted or source.context)
    return wanted or _DEFAULT_CONTEXT  # relative positions, as in T5, set no hard limit


@contextlib.contextmanager
def reporting_failure(what: str) -> Iterator[None]:
    """Turns whatever a library's loader raises, as for a damaged file, into an `InputError`."""
    try:
        yield
    except (ImportError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:300]
        raise InputError(f"cannot load {what}: {type(error).__name__}: {cause}") from error


def checked_device(device: Any) -> torch.device:
    """Gives the device that was named, if it works; by default an accelerator, or the CPU."""
    if device is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"cannot use device {device!r}: {error}") from error
