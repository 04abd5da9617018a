"""Real logits and a real head, and the shapes of large models."""

import functools

import pytest
import torch

from tests.conftest import SMOL, load_model
from tests.equivalence.oracle import assert_close, hard_rows, related_embeddings


@functools.cache
@torch.no_grad()
def real_logits():
    model, tokenizer = load_model(SMOL)
    prompt = tokenizer("We won the cup! The feeling in the room was pure", return_tensors="pt")
    return model(**prompt).logits[0, -2:]


@pytest.mark.hub
@pytest.mark.parametrize(("dtype", "tau"), [(torch.float32, 0.8), (torch.bfloat16, 0.5)], ids=str)
def test_a_real_model(op, dtype, tau):
    (model, tokenizer), logits = load_model(SMOL), real_logits().to(dtype)
    ids = [tokenizer.encode(word)[0] for word in (" joy", " anger", " fear")]
    probs = op.check(logits, model.lm_head.weight.detach().to(dtype), ids, tau=tau)
    assert probs[-1].argmax() == 0


@pytest.mark.large
@pytest.mark.parametrize(
    ("vocab", "dim", "k", "n_labels", "dtype"),
    [
        pytest.param(151_936, 2048, 50, 28, torch.float32, id="Qwen3-1.7B-float32"),
        pytest.param(151_936, 2048, 50, 28, torch.bfloat16, id="Qwen3-1.7B"),
        pytest.param(200_064, 3072, 1000, 2, torch.float16, id="Phi-4-mini"),
        pytest.param(50_257, 768, None, 77, torch.float32, id="GPT-2"),
        pytest.param(262_144, 8192, 1024, 1024, torch.bfloat16, id="contract-limits"),
        pytest.param(262_208, 64, 2048, 5, torch.float32, id="largest-k"),
    ],
)
def test_large_shapes(op, vocab, dim, k, n_labels, dtype):
    device = op.target.device
    if device == "cpu":
        dim, n_labels = 16, min(n_labels, 40)
    elif dim == 8192:
        vocab //= 8  # the float64 reference would take 50 GB
    rows = torch.cat([hard_rows(vocab), torch.randn(3, vocab) * 3]).to(device, dtype)
    embeddings = related_embeddings(vocab, dim, dtype, device)
    ids = torch.randint(vocab, (n_labels,)).tolist()
    probs = op.check(rows, embeddings, ids, k=k, tau=0.5)
    if device == "cuda":  # a batch that fills the GPU takes other launch shapes
        assert_close(op(rows.repeat(12, 1), embeddings, ids, k=k, tau=0.5), probs.repeat(12, 1))
