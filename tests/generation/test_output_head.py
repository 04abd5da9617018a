import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, GraniteConfig, LlamaConfig, MambaConfig

import semkernel as sk
from semkernel.models import runs
from semkernel.models.output_head import output_embeddings
from semkernel.scoring.paths import Request
from tests.conftest import SMOL, load_model
from tests.generation.helpers import brute_force

TINY = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def tiny_llama(vocab_size=300):
    return AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=vocab_size, **TINY)).eval()


def test_lora_adapter_is_part_of_the_head():
    import peft

    model = tiny_llama()
    base = model.lm_head.weight.detach().clone()
    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    model = peft.get_peft_model(model, config).eval()
    read = output_embeddings(model)
    assert not torch.allclose(read, base)
    torch.testing.assert_close(read, model.merge_and_unload().lm_head.weight)


def test_offloaded_head_with_a_bias():
    import accelerate

    model = tiny_llama()
    model.lm_head = torch.nn.Linear(32, 300, bias=True)
    expected = model.lm_head.weight.detach().clone()
    accelerate.cpu_offload(model, execution_device="cpu")
    assert model.lm_head.weight.is_meta
    torch.testing.assert_close(output_embeddings(model), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_quantised_head():
    model = tiny_llama()
    expected = model.lm_head.weight.detach().clone()
    model = torch.ao.quantization.quantize_dynamic(model, {"lm_head"})
    torch.testing.assert_close(output_embeddings(model), expected, atol=2e-3, rtol=0)


def test_heads_that_cannot_be_read_are_refused():
    class Squashing(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).relu()

    model = tiny_llama()
    model.lm_head = Squashing(32, 300)
    with pytest.raises(ValueError, match="not a linear map"):
        output_embeddings(model)
    with pytest.raises(ValueError, match="no language-model head"):
        output_embeddings(AutoModel.from_config(model.config))


@pytest.mark.hub
def test_head_narrower_than_the_tokenizer():
    with pytest.raises(ValueError, match="no tokens for 'joy'"):
        sk.SemanticLogitsProcessor.from_model(tiny_llama(60), load_model(SMOL)[1], ["joy"])


@pytest.mark.hub
@pytest.mark.filterwarnings("ignore:the model put only")
def test_wider_head_with_logit_scaling_outside_it():
    torch.manual_seed(0)
    tokenizer, labels = load_model(SMOL)[1], ["joy", "1"]
    config = GraniteConfig(vocab_size=49_200, logits_scaling=0.05, **TINY)
    model = AutoModelForCausalLM.from_config(config).eval()
    processor = sk.SemanticLogitsProcessor.from_model(
        model, tokenizer, labels, method="constrained", prune=0
    )
    ids = torch.tensor([[5, 6, 7]])
    out = model.generate(
        ids, logits_processor=[processor], max_new_tokens=2, output_logits=True,
        return_dict_in_generate=True,
    )  # fmt: skip
    expected = brute_force(model, tokenizer, labels, [5, 6, 7])
    torch.testing.assert_close(processor.label_probs(out, ids)[0], expected)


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
        runs.PrefixCache(),
        [9] * 20,
    )

    def alone(tokens):
        return model(torch.tensor([tokens])).logits[0, -1]

    for prompts in (
        [[*shared, 1], [*shared, 2, 3, 4, 5]],
        [[*shared[:7], 6], shared],
        [[3], [4, 5]],
    ):
        run = runs.start_run(model, prompts, 2, prefix)
        assert (
            isinstance(run, runs.BranchingRun) == (kind in ("llama", "gpt2"))
            or len(prompts[0]) == 1
        )
        torch.testing.assert_close(
            run.logits(), torch.stack([*map(alone, prompts)]), atol=1e-4, rtol=0
        )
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
    run = runs.start_run(model, prompts, 2)
    for tokens in [(), (7,), (7, 3)]:
        rows = range(0, len(prompts), max(len(tokens), 1))
        found = run.extend([Request(row, tokens) for row in rows]) if tokens else run.logits()
        expected = [model(torch.tensor([[*prompts[row], *tokens]])).logits[0, -1] for row in rows]
        torch.testing.assert_close(found, torch.stack(expected), atol=1e-5, rtol=0)
