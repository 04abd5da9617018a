"""Optional dependencies, and the command that installs a missing one."""

from importlib.util import find_spec

_MODULES = {
    "pandas": ["pandas"],
    "parquet": ["pyarrow"],
    "peft": ["peft"],
    "ray": ["ray", "pyarrow", "pandas"],
    "report": ["matplotlib"],
    "serve": ["fastapi", "uvicorn"],
    "server": ["httpx2"],
    "train": ["accelerate"],
}


def require(extra: str, purpose: str) -> None:
    for module in _MODULES[extra]:
        if find_spec(module) is None:
            raise ImportError(f"{purpose} needs {module}: pip install 'semkernel[{extra}]'")
