import copy
import functools
import gc
import hashlib
import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
os.environ.setdefault("RAY_worker_niceness", "0")  # or other tests would starve its workers
if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    torch.set_num_threads(max(1, (os.cpu_count() or 1) // int(workers)))
    os.environ["OMP_NUM_THREADS"] = str(
        torch.get_num_threads()
    )  # for the programs that tests start

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")

ROOT = Path(__file__).parents[1]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "distilbert/distilgpt2"
T5 = "google/flan-t5-small"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all that torch and transformers define


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings would report leaks at exit


def require(available, what):
    """Skip for want of a tool, except under CI, where it must be there."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def require_program(name):
    require(shutil.which(name), f"{name} on PATH")


def digest_of(files, *others):
    """Names a cached build after all that went into it."""
    contents = [path.read_bytes() for path in files]
    return hashlib.sha256(repr([contents, others]).encode()).hexdigest()[:16]


@pytest.fixture
def quick_build(tmp_path, tmp_path_factory):
    """Variables for a child process: the real compiler without optimisation, and an empty cache.

    Never set them in this process. A library is cached and kept whatever compiler built it, so
    later tests and benchmarks would get the slow one.
    """
    script = tmp_path_factory.mktemp("compiler") / "g++"
    script.write_text(f'#!/bin/sh\nexec {shutil.which("g++")} "$@" -O0\n')
    script.chmod(0o755)
    return {"CXX": str(script), "TORCH_EXTENSIONS_DIR": str(tmp_path / "cache")}


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A random model to load by name. Only such a one keeps what it computed from call to call."""
    from tests.generation import tiny

    folder = tmp_path_factory.mktemp("model")
    copy.deepcopy(tiny.model()).save_pretrained(folder)  # saving changes its configuration
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session", autouse=True)
def load_real_models_once():
    """Loading one by name asks the Hub nine times, and proves its routes: two seconds a test."""
    from semkernel.models import loading

    def once(load):
        cached = functools.cache(load)
        return lambda name, *rest: (cached if name in (SMOL, GPT2, T5) else load)(name, *rest)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("load_model", "load_config", "tokenizer_for"):
            patch.setattr(loading, name, once(getattr(loading, name)))
        yield


@functools.cache
def load_model(name):
    """A real model and its tokenizer, shared between tests: leave both as you found them."""
    import transformers

    kind = transformers.AutoModelForSeq2SeqLM if name == T5 else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(name, dtype=torch.float32).eval()
    return model, transformers.AutoTokenizer.from_pretrained(name)
