"""Peak memory beyond what was held before a call, and timing without page faults."""

import contextlib
import ctypes
import re
from collections.abc import Callable
from pathlib import Path

import torch


def peak_extra_bytes(call: Callable[[], object], device: str = "cpu") -> int | None:
    """On a CPU this is resident memory, which counts native allocations too; Linux only."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # or freed pages would be reused unseen
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    except OSError:
        return None
    before = _high_water_mark()
    call()
    return max(0, _high_water_mark() - before)


def keep_freed_pages() -> None:
    """Or a large tensor's page faults cost more than filling it, and fall on either contender."""
    mmap_max, trim_threshold = -4, -1  # glibc's malloc.h
    with contextlib.suppress(OSError):
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)


def _high_water_mark() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
