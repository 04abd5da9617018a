"""The CPU kernel's NEON path, cross-compiled and run under qemu-user, as a backend."""

import functools
import struct
import subprocess
import tempfile
from pathlib import Path

import torch

from semkernel.backends import cpu, native
from semkernel.backends.base import Result
from semkernel.backends.build import CSRC, cache_folder, sources
from tests.conftest import digest_of

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
WORKER = Path(__file__).with_name("worker.cpp")


def build():
    files = [WORKER, CSRC / "problem.h", *sorted((CSRC / "cpu").iterdir())]
    program = cache_folder() / f"arm-{digest_of(files)}"
    if not program.exists():
        program.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="build-", dir=program.parent) as folder:
            command = [COMPILER, *cpu.FLAGS, "-static", "-pthread", f"-I{CSRC}", WORKER]
            subprocess.run([*command, *sources("cpu"), "-o", "built"], cwd=folder, check=True)
            Path(folder, "built").replace(program)
    return program


class ArmBackend(cpu.CpuBackend):
    def __init__(self, *command):
        self._worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def launcher(self, shape):
        return functools.partial(self._solve_remotely, shape)

    def _solve_remotely(self, shape, logits, operands):
        weights = operands.weights._asdict()
        tensors = map(weights.get, ("log_peak", "tile_index", "tiles", "embeddings"))
        parts = map(_bytes_of, (logits, operands.label_ids, *tensors))
        for part in (native.sizes_of(shape), *parts):
            self._worker.stdin.write(struct.pack("q", len(part)) + part)
        self._worker.stdin.flush()

        n_probs = shape.batch * shape.n_labels
        reply = bytearray(self._worker.stdout.read(1 + 4 * (n_probs + 2 * shape.batch)))
        assert reply, f"the worker ended with {self._worker.wait()}"
        if reply[0]:
            raise cpu.error_for(reply[0])
        values = torch.frombuffer(reply[1:], dtype=torch.float32)
        probs, totals = (
            each.view(shape.batch, -1).clone() for each in values.tensor_split([n_probs])
        )
        return Result(probs, totals if shape.with_totals else None)


def _bytes_of(tensor):
    if tensor is None:
        return b""
    return tensor.detach().flatten().contiguous().view(torch.uint8).numpy().tobytes()


@functools.cache
def backend():
    return ArmBackend(EMULATOR, build())
