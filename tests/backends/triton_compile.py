"""Compiles what the launcher would pick for a GPU that is not here, and prints a JSON report.

It is a program of its own because the tests' process has Triton in interpreter mode:
    python -m tests.backends.triton_compile ARCH CASE...
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton

from benchmarks.host import pretend_to_have
from semkernel.backends.base import Shape
from semkernel.backends.triton.plan import DeviceProperties, make_plan

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


def shape(batch, vocab, k, n_labels, dtype, dim=0, with_totals=False):
    weights = (0, dtype, dim, 0.8) if dim else (1000,)
    return Shape(torch.device("cpu"), batch, vocab, k, n_labels, 1, dtype, with_totals, *weights)


def dense(batch, n_labels, dtype):
    """A table whose labels have no tokens, with 200 voters at temperature 2."""
    prepared = shape(batch, 151_936, 200, n_labels, dtype, with_totals=True)
    return prepared._replace(ids_per_label=0, temperature=2.0)


CASES = {
    "default-prepared-f32": shape(1024, 151_936, 50, 28, F32),
    "default-prepared-f16": shape(1, 151_936, 50, 28, F16, with_totals=True),
    "default-fused-f32": shape(1024, 151_936, 50, 28, F32, dim=2048),
    "default-fused-bf16": shape(1, 151_936, 50, 28, BF16, dim=2048),
    "default-fused-f16": shape(32, 151_936, 50, 28, F16, dim=2048),
    "default-fused-bf16-many-rows": shape(256, 151_936, 50, 28, BF16, dim=2048),
    "default-fused-f32-few-rows": shape(16, 151_936, 50, 28, F32, dim=2048),
    "default-fused-many-labels": shape(256, 151_936, 50, 1000, F32, dim=2048),
    "default-fused-large-k": shape(256, 151_936, 200, 28, BF16, dim=2048),
    "default-dense-few-labels": dense(256, 28, F32),
    "default-dense": dense(256, 150, F32),
    "default-dense-many-labels": dense(1, 1024, BF16),
    "smallest": shape(1, 101, 1, 1, F16, dim=3),
    "largest": shape(256, 262_144, 1024, 1024, BF16, dim=8192),
    "every-token-fused": shape(8, 49_152, 49_152, 77, F16, dim=576),
    "every-token": shape(2, 49_152, 49_152, 77, F32, with_totals=True),
}


def compile_case(case, arch):
    plan = make_plan(case, DeviceProperties(multiprocessors=132, major=arch // 10))
    dtypes = {name: dtype for name, (_, dtype) in plan.scratch.items()}
    dtypes |= {"logits": case.logits_dtype, "label_ids": torch.int64, "probs": F32}
    dtypes |= {"totals": F32} if case.with_totals else {}
    if case.embeddings_dtype:
        dtypes["embeddings"] = case.embeddings_dtype
    else:
        dtypes |= {"log_peak": F32, "tile_index": torch.int32, "tiles": F32}
    tensors = {name: torch.empty(16, dtype=dtype) for name, dtype in dtypes.items()}
    values = tensors | {"logits_stride": case.vocab, "embeddings_stride": case.dim}
    for launch in plan.launches:
        arguments = launch.arguments(values).values()
        yield launch.kernel.run(*arguments, grid=None, warmup=True, **launch.options)


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.check_output(command, text=True)
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "narrow_strides": bool(re.search(r"%(logits|embeddings)_stride: i32", kernel.asm["ttir"])),
        "shared_bytes": kernel.metadata.shared,
        "wide_loads": bool(re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64)", kernel.asm["ptx"])),
    }


if __name__ == "__main__":
    arch = int(sys.argv[1])
    pretend_to_have(arch)
    report = {
        name: {kernel.name: describe(kernel) for kernel in compile_case(CASES[name], arch)}
        for name in sys.argv[2:] or CASES
    }
    print(json.dumps({"triton": triton.__version__, "cases": report}))
