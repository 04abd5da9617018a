"""Builds and downloads what many tests share, side by side: python -m tests.prepare

Left to the tests, each worker would build the same libraries, and a core would idle in a download.
"""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

from huggingface_hub import hf_hub_download, try_to_load_from_cache

from semkernel.backends import cpu
from tests import arm, emulator
from tests.conftest import GPT2, MINILM, SMOL, T5


def download(name):
    if not try_to_load_from_cache(name, "model.safetensors"):
        hf_hub_download(name, "model.safetensors")


if __name__ == "__main__":
    is_quick = "--quick" in sys.argv
    with ThreadPoolExecutor() as pool:
        # What fails here is tried again, and reported, by the tests that need it.
        pool.submit(cpu.library)
        if emulator.AVAILABLE:
            pool.submit(emulator.build)
        if shutil.which(arm.COMPILER) and not is_quick:
            pool.submit(arm.build)
        if "not hub" not in sys.argv:
            defaults = ["google/flan-t5-base", "HuggingFaceTB/SmolLM2-360M-Instruct"]
            pool.map(download, [T5] if is_quick else [T5, SMOL, GPT2, MINILM, *defaults])
