"""The build hook behind `scripts/wheel`: it compiles the CPU kernel into the wheel.

The library uses neither Python's API nor torch's, so one wheel serves every release of both.
"""

import os
import shlex
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CpuKernelHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        source, library = Path(self.root, "csrc", "cpu"), Path(self._folder.name, "built.so")
        command = shlex.split(os.environ.get("CXX", "c++"))
        command += (source / "compile_flags.txt").read_text().split()
        command += ["-shared", "-fPIC", *sorted(source.glob("*.cpp")), "-o", library]
        subprocess.run(command, check=True)

        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data |= {"pure_python": False, "tag": f"py3-none-{platform}"}
        build_data["force_include"][str(library)] = "semkernel/backends/libsemkernel_cpu.so"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()
