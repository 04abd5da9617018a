import random

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, MambaConfig

from semkernel.models import routes
from semkernel.models.batching import Limits, Queue
from semkernel.models.branching import BranchingRun
from semkernel.models.forward import evaluating
from semkernel.models.packing import n_tokens
from semkernel.models.prefixes import NO_PREFIXES
from semkernel.scoring.paths import Request
from tests.models.families import model_of
from tests.models.test_output_head import TINY


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral", "mamba"])
@torch.no_grad()
def test_batches_and_branches_match_single_whole_passes(kind):
    from transformers import GPT2Config, MistralConfig

    config = {
        "llama": LlamaConfig(vocab_size=99, initializer_range=0.5, **TINY),
        "gpt2": GPT2Config(vocab_size=99, n_embd=32, n_layer=2, n_head=2, initializer_range=0.5),
        "mistral": MistralConfig(vocab_size=99, sliding_window=4, num_key_value_heads=1, **TINY),
        "mamba": MambaConfig(vocab_size=99, hidden_size=32, num_hidden_layers=2),
    }[kind]
    model, prefix, shared = (
        AutoModelForCausalLM.from_config(config).eval(),
        NO_PREFIXES,
        [9] * 20,
    )

    def alone(tokens):
        return model(torch.tensor([tokens])).logits[0, -1]

    for prompts in (
        [[*shared, 1], [*shared, 2, 3, 4, 5]],
        [[*shared[:7], 6], shared],
        [[3], [4, 5]],
    ):
        run = routes.start_run(model, prompts, 2, prefix, with_hidden=True)
        assert isinstance(run, BranchingRun) == (kind in ("llama", "gpt2")) or len(prompts[0]) == 1
        prefix = getattr(run, "held", prefix)
        logits, hidden = run.first()
        torch.testing.assert_close(logits, torch.stack([*map(alone, prompts)]), atol=1e-4, rtol=0)
        torch.testing.assert_close(model.lm_head(hidden), logits, atol=1e-4, rtol=0)
        for pairs in ([(0, (7,)), (0, (8,)), (1, (8,))], [(0, (8, 2))]):
            asked = [Request(*pair) for pair in pairs]
            expected = torch.stack([alone([*prompts[row], *tokens]) for row, tokens in asked])
            torch.testing.assert_close(run.extend(asked), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@torch.no_grad()
def test_packs_may_be_longer_than_the_context(attention):
    from transformers import GPT2Config

    torch.manual_seed(0)
    config = GPT2Config(vocab_size=99, n_embd=32, n_layer=2, n_head=2, n_positions=64)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    prompts = [[9] * 5 + torch.randint(99, (n,)).tolist() for n in range(1, 57, 2)]
    run = routes.start_run(model, prompts, 2)
    for tokens in [(), (7,), (7, 3)]:
        rows = range(0, len(prompts), max(len(tokens), 1))
        found = run.extend([Request(row, tokens) for row in rows]) if tokens else run.first().logits
        expected = [model(torch.tensor([[*prompts[row], *tokens]])).logits[0, -1] for row in rows]
        torch.testing.assert_close(found, torch.stack(expected), atol=1e-5, rtol=0)


@pytest.mark.parametrize("seed", range(20))
@torch.no_grad()
def test_any_tree_of_prompts_matches_whole_passes(seed, monkeypatch):
    """With few kinds of token and small packs, prompts share starts in every way that there is."""
    monkeypatch.setattr("semkernel.models.packing.PACK_TOKENS", 12)
    monkeypatch.setattr("semkernel.models.branching._WORTH_A_PASS", 6)
    for module in "branching", "routes":
        monkeypatch.setattr(f"semkernel.models.{module}.LONGEST_MASKED", 18)
    rng, model, known = random.Random(seed), model_of("gpt2"), NO_PREFIXES

    def tokens(most):
        return rng.choices([5, 6, 7], k=rng.randint(0, most))

    def check(logits, sequences):
        expected = [model(torch.tensor([each])).logits[0, -1] for each in sequences]
        torch.testing.assert_close(logits, torch.stack(expected), atol=1e-4, rtol=0)

    start = tokens(20)
    stems = [start + tokens(12) for _ in range(rng.randint(1, 4))]
    for _ in range(3):
        texts = rng.choices(range(len(stems)), k=rng.randint(1, 10))
        prompts = [stems[text] + tokens(9) or [5] for text in texts]
        groups = [[row for row, each in enumerate(texts) if each == text] for text in {*texts}]
        run = routes.start_run(model, prompts, 2, known, groups)
        check(run.first().logits, prompts)
        rows = rng.sample(range(len(prompts)), rng.randint(1, len(prompts)))
        asked = [Request(row, (8, 9)[:n]) for row in rows for n in (1, 2)]
        check(run.extend(asked), [[*prompts[row], *path] for row, path in asked])
        known = getattr(run, "held", known)


@pytest.mark.parametrize("seed", range(10))
def test_every_prompt_gets_into_one_batch_within_the_limits(seed):
    rng, limits, seen = random.Random(seed), Limits(8, 200, 30), []
    prompts = [rng.choices([5, 6], k=rng.randint(1, 90)) for _ in range(60)]
    queue = Queue(prompts, rng.choices(range(12), k=60), packable=rng.choice([0, 50, 100]))
    while queue:
        queue.remove(batch := queue.next_batch(limits))
        seen += (rows := [row for own in batch for row in own])
        assert len(rows) <= limits.prompts
        assert sum(n_tokens(prompts, own) for own in batch) <= limits.tokens
    assert sorted(seen) == list(range(60))


@torch.no_grad()
def test_cudnn_plans_no_attention_for_our_passes_on_a_gpu():
    is_on, models = torch.backends.cuda.cudnn_sdp_enabled, [torch.nn.Module() for _ in "ab"]
    for each in models:
        each.device = torch.device("cuda")
    first, second = map(evaluating, models)
    assert is_on()
    first.__enter__()
    with second:  # as two threads would, they overlap without nesting
        first.__exit__(None, None, None)
        assert not is_on()
    assert is_on()
