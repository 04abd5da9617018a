"""Peak memory, of a call and of a Ray driver, and timing without page faults."""

import contextlib
import ctypes
import re
import subprocess
import time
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


def peak_ray_bytes(driver: subprocess.Popen[bytes]) -> tuple[int, int]:
    """Waits for a process that starts a local Ray: its peak resident memory, and the store's.

    `ru_maxrss` would count its children. The object store is a sparse file in shared memory,
    which the raylet holds open. Linux only.
    """
    import psutil  # the kernel's benchmarks run without it

    resident = store = 0
    while driver.poll() is None:
        # A process may end at any point.
        with contextlib.suppress(OSError, IndexError, psutil.NoSuchProcess):
            resident = _high_water_mark(driver.pid)
            for child in psutil.Process(driver.pid).children():
                for file in Path(f"/proc/{child.pid}/fd").iterdir():
                    if file.readlink().name.startswith("plasma"):
                        store = max(store, 512 * file.stat().st_blocks)
        time.sleep(0.1)
    if driver.returncode:
        raise subprocess.CalledProcessError(driver.returncode, driver.args)
    return resident, store


def keep_freed_pages() -> None:
    """Or a large tensor's page faults cost more than filling it, and fall on either contender."""
    mmap_max, trim_threshold = -4, -1  # glibc's malloc.h
    with contextlib.suppress(OSError):
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)


def _high_water_mark(process: int | str = "self") -> int:
    status = Path(f"/proc/{process}/status").read_text()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])
