"""`Classifier` and `Judge` on a GPU give what they give on the CPU. It is part of the GPU check.

Without a GPU, it still compares the half types with float32.
"""

import copy

import numpy as np
import pytest
import torch

import semkernel as sk
from tests.generation import tiny

pytestmark = pytest.mark.filterwarnings("ignore:the model put only")
TEXTS = [*tiny.TEXTS, "I lost my card and found it. " * 20, "", "what joy"]
MANY = [f"{first} {second}" for first in tiny.WORDS for second in ("card", "lost", "found")]
QUESTIONS = {
    "noul": {"type": "noul", "instructions": "Is it lost?"},
    "few": {"type": "choice", "criteria": tiny.TANGLED},
    "many": {"type": "choice", "criteria": MANY},
    "score": {"type": "score", "criteria": ["calm", "anger"]},
}
SHORTLISTED = (1, 5)  # a random model's votes all but tie, so rounding changes what these list


def answers(model, **options):
    found = [
        sk.Classifier(model, labels, method=method, **options).classify(TEXTS)
        for labels, method in [(tiny.TANGLED, "auto"), (MANY, "auto"), (MANY, "semantic")]
    ]
    found += sk.Judge(model, **options).classify(TEXTS, QUESTIONS).values()
    return [each.probs for each in found]


@pytest.mark.parametrize("kind", ["qwen3", "t5"])
def test_every_type_on_the_device_agrees_with_float32_on_the_cpu(kind, tmp_path):
    copy.deepcopy(tiny.model(kind)).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    expected = answers(tmp_path, device="cpu", backend="torch")
    found = answers(tmp_path, device=tiny.DEVICE, dtype=torch.float32, batch_size=3)
    rounded = answers(tmp_path, device=tiny.DEVICE, dtype=torch.bfloat16)
    for number, wanted in enumerate(expected):
        np.testing.assert_allclose(found[number], wanted, atol=1e-3)
        np.testing.assert_allclose(rounded[number].sum(1), wanted.sum(1), atol=1e-6)
        if number not in SHORTLISTED:
            np.testing.assert_allclose(rounded[number], wanted, atol=0.05)


@pytest.mark.parametrize("kind", ["qwen3", "t5"])
def test_torchs_default_device_does_not_matter(kind):
    model, options = tiny.model(kind), {"tokenizer": tiny.tokenizer()}
    expected = answers(model, **options)
    with torch.device("meta"):
        found = answers(model, **options)
    np.testing.assert_allclose(np.hstack(found), np.hstack(expected), atol=1e-5)
