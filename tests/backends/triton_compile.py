"""Compiles what the launcher would pick for a GPU that is not here, and prints a JSON report.

It is a program of its own because the tests' process has Triton in interpreter mode:
    python -m tests.backends.triton_compile ARCH CASE...
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from semkernel.backends.triton.plan import DeviceProperties, Shape, make_plan

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


def shape(batch, vocab, k, n_labels, dtype, dim=0, with_totals=False):
    fused = (dtype, dim, dim, 0.8) if dim else ()
    return Shape(batch, vocab, k, n_labels, 1, dtype, vocab, with_totals, *fused)


CASES = {
    "default-prepared-f32": shape(1024, 151_936, 50, 28, F32),
    "default-prepared-f16": shape(1, 151_936, 50, 28, F16, with_totals=True),
    "default-fused-f32": shape(1024, 151_936, 50, 28, F32, dim=2048),
    "default-fused-bf16": shape(1, 151_936, 50, 28, BF16, dim=2048),
    "default-fused-f16": shape(32, 151_936, 50, 28, F16, dim=2048),
    "smallest": shape(1, 101, 1, 1, F16, dim=3),
    "largest": shape(256, 262_144, 1024, 1024, BF16, dim=8192),
    "every-token": shape(2, 49_152, 49_152, 77, F32, with_totals=True),
}


def compile_case(case, arch):
    plan = make_plan(case, DeviceProperties(multiprocessors=132, use_pdl=arch >= 90))
    dtypes = {name: dtype for name, (_, dtype) in (plan.results | plan.scratch).items()}
    dtypes |= {"logits": case.logits_dtype, "label_ids": torch.int64}
    if case.embeddings_dtype:
        dtypes["embeddings"] = case.embeddings_dtype
    else:
        dtypes |= {"log_peak": F32, "tile_index": torch.int32, "tiles": F32}
    tensors = {name: torch.empty(16, dtype=dtype) for name, dtype in dtypes.items()}
    for launch in plan.launches:
        yield launch.kernel.run(
            *launch.arguments(tensors), grid=None, warmup=True, **launch.options
        )


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.check_output(command, text=True)
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared_bytes": kernel.metadata.shared,
        "wide_loads": bool(re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64)", kernel.asm["ptx"])),
    }


def pretend_to_have(arch):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", arch, 32),
        )
    )


if __name__ == "__main__":
    arch = int(sys.argv[1])
    pretend_to_have(arch)
    report = {
        name: {kernel.name: describe(kernel) for kernel in compile_case(CASES[name], arch)}
        for name in sys.argv[2:] or CASES
    }
    print(json.dumps({"triton": triton.__version__, "cases": report}))
