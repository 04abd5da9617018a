import math

import pytest
import torch

import semkernel as sk

LOGITS, EMBEDDINGS = torch.zeros(2, 10), torch.ones(10, 4)
ZERO_ROW = EMBEDDINGS.index_fill(0, torch.tensor([1]), 0)


def prepared(logits, output_embeddings, label_token_ids, **options):
    return sk.SemanticSoftmax(output_embeddings, label_token_ids, **options)(logits)


@pytest.mark.parametrize("form", [sk.semantic_softmax, prepared])
@pytest.mark.parametrize(
    ("name", "value", "error", "shown"),
    [
        ("logits", torch.zeros(2, 9), ValueError, r"\(2, 9\)"),
        ("logits", torch.tensor(1.0), ValueError, r"\(\)"),
        ("logits", LOGITS.double(), TypeError, "float64"),
        ("logits", LOGITS.numpy(), TypeError, "ndarray"),
        ("logits", LOGITS.to("meta"), ValueError, "meta"),
        ("output_embeddings", torch.ones(10), ValueError, r"\(10,\)"),
        ("output_embeddings", EMBEDDINGS.long(), TypeError, "int64"),
        ("output_embeddings", ZERO_ROW, ValueError, "zero"),
        ("label_token_ids", [], ValueError, "empty"),
        ("label_token_ids", [[0], []], ValueError, r"\[1\] is empty"),
        ("label_token_ids", [0, 10], ValueError, "has 10"),
        ("label_token_ids", torch.tensor([0, -1]), ValueError, "has -1"),
        ("label_token_ids", [0, 1.5], TypeError, "1.5"),
        ("label_token_ids", "joy", TypeError, "joy"),
        ("k", 0, ValueError, "got 0"),
        ("k", 2.0, TypeError, "2.0"),
        ("k", True, TypeError, "True"),
        ("tau", -0.1, ValueError, "-0.1"),
        ("tau", 1 - 1e-9, ValueError, "float32"),
        ("tau", math.nan, ValueError, "nan"),
        ("temperature", 0, ValueError, "positive and finite.*got 0"),
        ("temperature", -2.0, ValueError, "got -2.0"),
        ("temperature", math.inf, ValueError, "got inf"),
        ("temperature", math.nan, ValueError, "got nan"),
        ("temperature", 1e-40, ValueError, "from 1e-30.*got 1e-40"),
        ("temperature", None, TypeError, "None"),
        ("temperature", True, TypeError, "True"),
        ("temperature", torch.tensor(2.0), TypeError, "tensor"),
        ("label_token_ids", None, TypeError, "None"),
        ("backend", "gpu", ValueError, "'gpu'"),
        ("backend", "cuda", ValueError, "device cpu"),
    ],
)
def test_errors_name_the_argument_and_the_value(form, name, value, error, shown):
    arguments = {"logits": LOGITS, "output_embeddings": EMBEDDINGS, "label_token_ids": [0, 1]}
    with pytest.raises(error, match=shown) as raised:
        form(**arguments | {name: value})
    assert name in str(raised.value)


@pytest.mark.parametrize("bad", [-1.0, math.nan, math.inf])
def test_weights_must_be_finite_and_not_negative(bad):
    with pytest.raises(ValueError, match=f"weights .* got {bad}"):
        sk.SemanticSoftmax.from_weights(torch.tensor([[1.0, bad], [0, 1]]), [0, 1])
