"""No argument and no state can crash the process, or pass for a result."""

import contextlib
import random

import pytest
import torch

from tests.equivalence.oracle import related_embeddings

FUSED, PREPARED = torch.ops.semkernel.semantic_softmax, torch.ops.semkernel.prepared_vote
VOCAB = 70
DTYPES = [torch.float16, torch.float64, torch.int32, torch.int64, torch.uint8, torch.bool]


def arguments_for(op, n_labels=3, k=9):
    device, backend = op.target.device, op.target.backend
    logits, embeddings = torch.randn(2, VOCAB).to(device), related_embeddings(VOCAB, 8).to(device)
    ids = torch.arange(n_labels, device=device)[:, None]
    if op.form == "fused":
        return FUSED, [logits, embeddings, ids, k, 0.3, backend]
    module = op.target.prepare_from_weights(torch.rand(VOCAB, n_labels), ids)
    return PREPARED, [
        logits,
        module.log_peak,
        module.tile_index,
        module.tiles,
        ids,
        k,
        True,
        backend,
    ]


def reshaped(tensor, rng):
    axis = rng.randrange(tensor.dim())
    return rng.choice([
        lambda: tensor.narrow(axis, 0, 0),
        lambda: tensor.narrow(axis, 0, len(tensor.unbind(axis)) // 2).clone(),
        lambda: torch.cat([tensor, tensor], axis),
        lambda: tensor[None],
        lambda: tensor.select(axis, 0),
        lambda: tensor.flatten()[0],
        lambda: tensor.transpose(0, -1),
        lambda: tensor.repeat_interleave(2, -1)[..., ::2],
        lambda: tensor.narrow(axis, 0, 1).clone().expand_as(tensor),
        lambda: tensor.to(rng.choice(DTYPES)),
        lambda: tensor.to_sparse(),
        lambda: tensor.to("meta"),
    ])()  # fmt: skip


def with_wild_values(tensor, rng):
    wild = [torch.nan, torch.inf, -torch.inf, 3e38] if tensor.is_floating_point() else []
    wild = wild or [-1, VOCAB, torch.iinfo(tensor.dtype).max, torch.iinfo(tensor.dtype).min]
    hit = torch.rand(tensor.shape, device=tensor.device) < rng.choice([0.1, 1])
    return tensor.masked_fill(hit, rng.choice(wild))


def damaged(value, rng):
    if isinstance(value, torch.Tensor):
        return rng.choice([reshaped, reshaped, with_wild_values])(value, rng)
    choices = {int: [0, -1, VOCAB + 1, 2**62, -(2**62)], float: [-1.0, 1.0, torch.nan, torch.inf]}
    return rng.choice(choices.get(type(value), [value]))


def assert_is_a_result(probs):
    """Each row is a distribution, or NaN."""
    assert probs.dtype == torch.float32
    rows = probs[~probs.isnan().all(-1)]
    assert (rows >= 0).all()
    torch.testing.assert_close(rows.sum(-1), rows.new_ones(len(rows)))


def test_random_damage_to_the_ops_arguments(op):
    is_quick = op.target.device == "cpu" and not op.target.simulated  # a GPU compiles each shape
    rng, n_refused, n_trials = random.Random(0), 0, 600 if is_quick else 60
    for _ in range(n_trials):
        call, arguments = arguments_for(op, rng.choice([3, 40]), rng.choice([1, 9, VOCAB]))
        for place in rng.sample(range(len(arguments) - 1), rng.choice([1, 1, 2])):
            arguments[place] = damaged(arguments[place], rng)
        try:
            result = call(*arguments)
        except (ValueError, TypeError):
            n_refused += 1
            continue
        probs = result if op.form == "fused" else result[0]
        has_finite_weights = op.form == "fused" or arguments[3].abs().max() <= 1
        if not probs.is_meta and has_finite_weights and arguments[1].float().abs().max() < 1e15:
            assert_is_a_result(probs)
    assert 0.3 < n_refused / n_trials < 0.9


def test_random_damage_to_a_state_dict(target):
    rng, logits = random.Random(0), torch.randn(1, VOCAB, device=target.device)
    module = target.prepare(related_embeddings(VOCAB, 8), [1, 2, 3], k=9, tau=0.3)
    sound, expected, n_refused = module.state_dict(), module(logits), 0
    for _ in range(30 if target.simulated else 300):
        name = rng.choice(list(sound))
        try:
            module.load_state_dict(sound | {name: damaged(sound[name], rng)})
        except ValueError:
            n_refused += 1
            assert torch.equal(module(logits), expected)
        else:
            assert_is_a_result(module(logits))
            module.load_state_dict(sound)
    assert n_refused > 10


@pytest.mark.parametrize(
    ("place", "change", "error", "shown"),
    [
        (1, lambda embeddings: embeddings[:, :0], ValueError, "neither 0"),
        (2, lambda ids: ids.int(), TypeError, "label_ids must be a torch.int64"),
        (2, lambda ids: ids[:, :0], ValueError, "not empty"),
        (3, lambda k: 0, ValueError, "k must be at least 1"),
        (3, lambda k: -5, ValueError, "k must be at least 1"),
        (6, lambda temperature: 0.0, ValueError, "temperature must be positive"),
    ],
)
def test_the_op_names_what_is_wrong(place, change, error, shown):
    arguments = [torch.zeros(1, 4), torch.eye(4), torch.tensor([[0], [1]]), 2, 0.5, "auto", 1.0]
    arguments[place] = change(arguments[place])
    for needs_grad in (False, True):
        with pytest.raises(error, match=shown):
            FUSED(arguments[0].requires_grad_(needs_grad), *arguments[1:])


@pytest.mark.parametrize("bad", [-1, VOCAB + 10**6, 2**31 - 1])
@pytest.mark.parametrize("name", ["tile_index", "label_ids"])
@pytest.mark.parametrize("n_labels", [3, 40])
def test_an_index_past_the_table_is_never_followed(target, name, bad, n_labels):
    # The labels' ids are read where nobody votes, and the tiles' where somebody does.
    weights = torch.full((VOCAB, n_labels), float(name == "tile_index"))
    module = target.prepare_from_weights(weights, range(n_labels), k=9)
    logits = torch.randn(2, VOCAB, device=target.device)
    module(logits)
    getattr(module, name)[..., -1] = bad
    with contextlib.suppress(ValueError):
        assert module(logits).isnan().all()
    if target.device == "cpu":
        with pytest.raises(ValueError, match=f"damaged: {name}"):
            module(logits.requires_grad_())
