"""The table is prepared in float32, a block at a time, and holds the reference's weights."""

import contextlib
import math

import pytest
import torch

import semkernel as sk
from semkernel.ops.weights import cosines_with
from tests.equivalence.oracle import DTYPES, related_embeddings

VOCAB, IDS = 700, [[3, 650], [3], [699, 0, 128], [127]]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr("semkernel.ops.weights._ROWS_IN_CACHE", 64)
    monkeypatch.setattr("semkernel.ops.weights._BLOCK_ELEMENTS", 128 * 12)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("context", [contextlib.nullcontext, lambda: torch.autocast("cpu")])
@pytest.mark.parametrize("tau", [0, 0.3, 1 - 1e-7])
def test_it_holds_the_references_weights(dtype, context, tau):
    embeddings = related_embeddings(VOCAB, 48)
    if dtype != torch.float16:  # norms over nearly all of the contract's range
        embeddings *= 10 ** torch.empty(VOCAB, 1).uniform_(-14, 14)
    embeddings = embeddings.index_fill(0, torch.tensor([9, 698]), 0).to(dtype)
    with context():
        found = sk.SemanticSoftmax(embeddings, IDS, tau=tau).weights_of(torch.arange(VOCAB))
    expected = sk.reference.semantic_weights(embeddings.double(), IDS, tau=tau)
    torch.testing.assert_close(found.double(), expected, atol=1e-6, rtol=0)
    assert all((found[ids, label] > 0).all() for label, ids in enumerate(IDS))


@pytest.mark.parametrize(
    ("value", "message"), [(math.nan, "finite"), (-math.inf, "finite"), (1e25, "to 1e15")]
)
def test_a_row_that_float32_cannot_take_is_named(value, message):
    embeddings = related_embeddings(VOCAB, 48)
    embeddings[300, 5] = value
    with pytest.raises(ValueError, match=f"{message}, but row 300"):
        sk.SemanticSoftmax(embeddings, IDS)


def test_centring_needs_no_centred_copy():
    embeddings = related_embeddings(VOCAB, 48) + 3
    embeddings[-1] = 0
    centred = torch.nn.functional.normalize(embeddings.double() - embeddings.mean(0))
    targets, centred[-1] = centred[:5].float(), 0
    found = torch.cat([x for _, x in cosines_with(embeddings, targets, centre=embeddings.mean(0))])
    torch.testing.assert_close(found.double(), centred @ centred[:5].T, atol=1e-4, rtol=0)
