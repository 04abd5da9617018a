import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, GraniteConfig, LlamaConfig

import semkernel as sk
from semkernel.models.output_head import output_embeddings
from tests.conftest import SMOL, load_model
from tests.scoring.brute_force import BruteForce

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
    expected = BruteForce(model, tokenizer, labels).probs([5, 6, 7])
    torch.testing.assert_close(processor.label_probs(out, ids)[0], expected)
