"""The GPU kernels compile for GPUs that are not here, and fit them."""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec

import pytest

from semkernel.backends.build import CSRC, cache_folder, sources
from semkernel.backends.cuda import nvcc_flags
from tests.conftest import digest_of, require, require_program

STATIC_SHARED_BYTES = 48 << 10  # on every GPU
# For sm_80 code this is the smallest of the GPUs that run it, sm_86.
DYNAMIC_SHARED_BYTES = {75: 64 << 10, 80: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
# Between them these have every kernel, and each kind of product.
SOME_CASES = [
    f"default-{x}" for x in ("dense", "fused-f32", "fused-bf16-many-rows", "prepared-f16")
]


def compile_cuda(arch, folder):
    """ptxas's report and the PTX, which are kept until the source or the compiler changes."""
    [source] = sources("cuda")
    command = ["nvcc", *nvcc_flags(*divmod(arch, 10)), "-Xptxas=-v", "-Werror=all-warnings"]
    files = [CSRC / "problem.h", *sorted(source.parent.iterdir())]
    version = subprocess.check_output(["nvcc", "--version"])
    kept = cache_folder() / f"nvcc-{digest_of(files, command, version)}.json"
    if not kept.exists():
        built = subprocess.run(
            [*command, "--keep", "-c", source], cwd=folder, capture_output=True, text=True
        )
        assert built.returncode == 0, built.stderr
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps([built.stderr, next(folder.glob("*.ptx")).read_text()]))
    return json.loads(kept.read_text())


@pytest.mark.slow
@pytest.mark.parametrize("arch", [75, 80, 90, 100, 120])
def test_nvcc(arch, tmp_path):
    require_program("nvcc")
    report, ptx = compile_cuda(arch, tmp_path)
    kernels = report.split("Compiling entry function")[1:]
    for name in ("scan", "select", "table_vote", "fused_vote", "dots", "table"):
        assert any(f"{name}_kernel" in kernel for kernel in kernels)
    for kernel in kernels:
        assert " 0 bytes spill stores" in kernel, kernel
        assert sum(map(int, re.findall(r"(\d+) bytes smem", kernel))) <= STATIC_SHARED_BYTES
    entries = ptx.split(".entry ")[1:]
    wide = [e for e in entries if re.search("scan_kernel|dots_kernel.*Packet", e.partition("(")[0])]
    assert len(wide) == 9
    assert all(re.search(r"ld\.global\S*\.v4\.[ubf]32", entry) for entry in wide)


def without_the_interpreter(version, module, *arguments):
    require(find_spec("triton"), "Triton")
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    if version != "installed":
        require(
            "SEMKERNEL_TEST_TRITONS" in os.environ, "the other Tritons that scripts/test installs"
        )
        environment["PYTHONPATH"] = f"{os.environ['SEMKERNEL_TEST_TRITONS']}/triton-{version}"
    command = [sys.executable, "-m", f"tests.backends.{module}", *arguments]
    return subprocess.check_output(command, env=environment, stderr=subprocess.PIPE)


@pytest.mark.slow
@pytest.mark.parametrize("version", ["installed", "3.6", "3.8"])
def test_a_direct_launch_passes_what_tritons_own_would(version):
    assert without_the_interpreter(version, "triton_launch") == b"the same\n"


@pytest.mark.slow
def test_the_compiled_ir_stays_in_bounds_and_gives_pytorchs_results():
    for case, found in json.loads(without_the_interpreter("3.8", "triton_semantics")).items():
        assert found["error"] < 1e-4, case
        assert found["launches"] >= 2, case
        assert found["shared buffers"] in ([], ["partials"]), case  # a counter orders those


@pytest.mark.slow
def test_that_finds_a_scratch_buffer_that_is_one_element_short():
    with pytest.raises(subprocess.CalledProcessError) as caught:
        without_the_interpreter("3.8", "triton_semantics", "--short-scratch")
    assert b"past the end of the tensor passed as `maxima`" in caught.value.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "arch", "cases"),
    [
        *((version, 90, []) for version in ("installed", "3.6")),
        ("installed", 80, []),
        *(("3.8", arch, SOME_CASES) for arch in (75, 90, 100, 120)),
    ],
)
def test_triton(version, arch, cases):
    report = json.loads(without_the_interpreter(version, "triton_compile", str(arch), *cases))
    assert version == "installed" or report["triton"].startswith(version)

    for case, kernels in report["cases"].items():
        for name, kernel in kernels.items():
            assert kernel["shared_bytes"] <= DYNAMIC_SHARED_BYTES[arch], (case, name)
            may_spill = arch == 75 or not case.startswith("default")  # a T4 takes the CUDA backend
            assert kernel["spilled_bytes"] == 0 or may_spill, (case, name)
            assert not kernel["narrow_strides"], (case, name)  # `logits[:, -1]` may pass 2^31
            if name in ("scan_kernel", "dots_kernel") and case != "smallest":
                assert kernel["wide_loads"], (case, name)
    assert "dots_kernel" in report["cases"]["default-fused-f32"]


def test_batch_sizes_share_a_few_compiled_kernels():
    require(find_spec("triton"), "Triton")
    from semkernel.backends.triton.plan import DeviceProperties, make_plan
    from tests.backends.triton_compile import BF16, shape

    variants = {
        repr((launch.settings | {"n_parts": None, "stored_tiles": None}, launch.options))
        for batch in range(1, 2049)
        for launch in make_plan(
            shape(batch, 151_936, 50, 28, BF16, 2048), DeviceProperties(132, 9)
        ).launches
    }
    assert len(variants) <= 10 + 5  # the second set is for shared weights
