import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, MambaConfig

from semkernel.models import packing, routes
from semkernel.scoring.paths import Request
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
        packing.PrefixCache(),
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
        assert (
            isinstance(run, packing.BranchingRun) == (kind in ("llama", "gpt2"))
            or len(prompts[0]) == 1
        )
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
