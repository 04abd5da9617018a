"""Building `csrc/` on first use, through torch's C++ extensions, and caching the result.

Each build has a private folder and publishes its library with one atomic rename. No lock is
shared, so a killed build leaves nothing to wait for and simultaneous builds cannot collide.
"""

import contextlib
import ctypes
import hashlib
import os
import platform
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from semkernel._utils.waiting import explained
from semkernel.errors import BackendError

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the sources inside the package, a checkout beside it.
CSRC = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"

_ABANDONED_AFTER_SECONDS = 24 * 3600
_building = threading.Lock()  # a build edits this process's PATH


def cache_folder() -> Path:
    if chosen := os.environ.get("TORCH_EXTENSIONS_DIR"):
        return Path(chosen, "semkernel")
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(caches, "torch_extensions", "semkernel")


def load_library(name: str, flags: Sequence[str], cuda_flags: Sequence[str] = ()) -> ctypes.CDLL:
    """Build the library of `csrc/<name>/`, unless the wheel or the cache has it."""
    with contextlib.suppress(OSError):  # only a platform wheel has it, and for some systems
        return ctypes.CDLL(str(Path(__file__).with_name(f"libsemkernel_{name}.so")))
    cached = _cached_path(name, [*flags, *cuda_flags])
    with _building:
        with contextlib.suppress(OSError):  # absent or unloadable: build it again
            return ctypes.CDLL(str(cached))
        with _private_folder(cached.parent) as folder:
            built = _compile(name, flags, cuda_flags, folder)
            library = ctypes.CDLL(str(built))
            with contextlib.suppress(OSError):  # a read-only cache costs a build per process
                _publish(built, cached)
            return library


def is_cached(name: str, flags: Sequence[str]) -> bool:
    return os.path.exists(_cached_path(name, flags))


def sources(name: str) -> list[Path]:
    return sorted(path for path in (CSRC / name).iterdir() if path.suffix in (".cpp", ".cu"))


def _cached_path(name: str, flags: Sequence[str]) -> Path:
    machine = (torch.__version__, platform.system(), platform.machine(), flags)
    digest = hashlib.sha256(repr(machine).encode())
    for path in sorted([*CSRC.glob("*.h"), *(CSRC / name).iterdir()]):
        digest.update(path.read_bytes())
    return cache_folder() / f"{name}-{digest.hexdigest()[:16]}.so"


def _compile(name: str, flags: Sequence[str], cuda_flags: Sequence[str], folder: Path) -> Path:
    from torch.utils import cpp_extension  # slow to import, and a cache hit needs none of it

    compiler = cpp_extension.get_cxx_compiler()
    if not shutil.which(compiler.split()[0]):
        raise BackendError(f"no C++ compiler: {compiler!r} was not found; install g++ or set CXX")
    if cuda_flags and cpp_extension.CUDA_HOME is None:
        raise BackendError("nvcc was not found; install the CUDA toolkit or set CUDA_HOME")
    try:
        notice = f"semkernel: building the {name} kernel, once. That takes about half a minute."
        with _ninja_on_path(), explained(notice):
            cpp_extension.load(
                f"semkernel_{name}",
                [str(path) for path in sources(name)],
                extra_cflags=list(flags),
                extra_cuda_cflags=list(cuda_flags),
                build_directory=str(folder),
                is_python_module=False,
            )
    except Exception as error:
        diagnostics = re.findall(r".*\berror\b.*: .*", str(error))  # the whole log stays chained
        cause = diagnostics[0] if diagnostics else str(error)[-300:]
        raise BackendError(f"building the {name} kernel failed: {cause}") from error
    return next(folder.glob("*.so"))


def _publish(built: Path, cached: Path) -> None:
    with built.open("rb") as file:
        os.fsync(file.fileno())  # or a power cut could leave half a library under the final name
    built.replace(cached)


@contextlib.contextmanager
def _private_folder(cache: Path) -> Iterator[Path]:
    try:
        cache.mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory(prefix="build-", dir=cache)
    except OSError:
        folder = tempfile.TemporaryDirectory(prefix="semkernel-build-")
    with contextlib.suppress(OSError):
        for other in cache.glob("build-*"):
            if time.time() - other.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                shutil.rmtree(other)
    with folder as path:
        yield Path(path)


@contextlib.contextmanager
def _ninja_on_path() -> Iterator[None]:
    """Puts ninja on PATH for torch, as an environment that is not activated lacks it there."""
    if shutil.which("ninja"):
        yield
        return
    import ninja

    before = os.environ.get("PATH", os.defpath)
    os.environ["PATH"] = before + os.pathsep + ninja.BIN_DIR
    try:
        yield
    finally:
        os.environ["PATH"] = before
