from unittest import mock

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, GraniteConfig, LlamaConfig

import semkernel as sk
from semkernel.models import loading
from semkernel.models.output_head import output_embeddings
from tests.conftest import SMOL, load_model
from tests.models.families import model_of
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


def test_a_head_that_has_no_room_on_its_device_is_built_on_the_cpu():
    def new_empty(self, *size, device):
        devices.append(device)
        if device != "cpu":
            raise torch.OutOfMemoryError
        return torch.empty(*size)

    import peft

    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    model, devices = peft.get_peft_model(tiny_llama(), config).eval(), []
    with mock.patch.object(torch.Tensor, "new_empty", new_empty):
        read = output_embeddings(model)
    assert len(devices) == 2
    torch.testing.assert_close(read, model.merge_and_unload().lm_head.weight)


def test_running_out_of_memory_is_not_blamed_on_the_head():
    class Full(torch.nn.Linear):
        def forward(self, x):
            raise torch.OutOfMemoryError

    model = tiny_llama()
    model.lm_head = Full(32, 300)
    with pytest.raises(torch.OutOfMemoryError):
        output_embeddings(model)


@pytest.mark.parametrize("family", ["qwen3", "gpt2", "mamba", "t5", "bart", "gemma3"])
@torch.no_grad()
def test_a_named_model_in_a_half_type_gives_float32_logits(family, tmp_path):
    model_of(family).save_pretrained(tmp_path)
    model, states = loading.load_model(str(tmp_path), "cpu", "bfloat16", False), []
    head, ids = model.get_output_embeddings(), torch.tensor([[5, 6, 7]])
    decoded = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    with head.register_forward_pre_hook(lambda _, given: states.append(given[0])):
        logits = model(input_ids=ids, **decoded).logits
    torch.testing.assert_close(logits, states[0].float() @ head.weight.float().T)
    assert output_embeddings(model).data_ptr() == head.weight.data_ptr()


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
