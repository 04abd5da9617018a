"""The classifier and the processor against one plain pass for each prompt and spelling."""

import functools

import numpy as np
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import semkernel as sk
from semkernel.models import routes
from semkernel.models.forward import unwrapped
from tests.generation import tiny
from tests.models.families import ADAPTERS, CONFIGS, SWITCH, config_of, model_of
from tests.scoring.brute_force import BruteForce

pytestmark = pytest.mark.filterwarnings("ignore:the model put only", "ignore:Position ids are not")
LEAD = "the anger of fear, " * 3
TEXTS = ["what joy", "I lost my card and found it " * 9 + "So.", "I lost my card and found it"]
LABELS = ("joy", "card", "card lost")
PACKED = {"qwen3", "gpt2", "phi3", "mistral", "gpt_oss", "gemma3", "mistral3", "LoraConfig"}


def classifier(model, **options):
    options = {"template": LEAD + "{text}", "answer_start": "", "method": "constrained"} | options
    return sk.Classifier(model, LABELS, tokenizer=tiny.tokenizer(), prune=0, **options)


@functools.cache
def expected(family):
    oracle = BruteForce(model_of(family), tiny.tokenizer(), LABELS)
    return torch.stack([oracle.probs(tiny.tokenizer().encode(LEAD + text)) for text in TEXTS])


def assert_plain(found, family, rows=slice(None)):
    np.testing.assert_allclose(found, expected(family)[rows], rtol=2e-4, atol=0)


def test_one_text_is_past_the_switch():
    lengths = [len(tiny.tokenizer().encode(LEAD + text)) for text in TEXTS]
    assert lengths[0] < lengths[2] < SWITCH - 12 < SWITCH < lengths[1]


@pytest.mark.parametrize("family", [*CONFIGS, *ADAPTERS])
def test_classifier_whatever_the_neighbours_and_earlier_calls(family, tmp_path):
    model = model_of(family)
    if family in CONFIGS:  # by folder, which also keeps prefixes from call to call
        model.save_pretrained(tmp_path)
        model = tmp_path
    clf = classifier(model)
    for rows in [0, 1, 2], [1], [2, 0], [0]:
        assert_plain(clf.predict_proba([TEXTS[row] for row in rows]), family, rows)
    whole, alone = (
        clf.engine.compare(texts, clf.question, [clf.recipe], with_hidden=True)
        for texts in (TEXTS, TEXTS[2:])
    )
    np.testing.assert_allclose(whole.hidden[2:], alone.hidden, atol=1e-4)
    if family in PACKED:
        assert routes.is_proven(clf.engine.source.model, "packed")


@pytest.mark.parametrize("family", [*CONFIGS, *ADAPTERS])
def test_processor(family):
    model, tokenizer = model_of(family), tiny.tokenizer()
    processor = sk.SemanticLogitsProcessor.from_model(
        model, tokenizer, LABELS, method="constrained", prune=0
    )
    side = "right" if model.config.is_encoder_decoder else "left"

    def check(rows):
        prompts = [LEAD + TEXTS[row] for row in rows]
        inputs = tokenizer(prompts, padding=True, padding_side=side, return_tensors="pt")
        out = model.generate(**inputs, logits_processor=[processor], max_new_tokens=9)
        assert_plain(processor.label_probs(out, inputs), family, rows)
        for row, text in zip(rows, tokenizer.batch_decode(out), strict=True):
            assert LABELS[expected(family)[row].argmax()] + "</s>" in text

    for row in range(len(TEXTS)):
        check([row])
    # PEFT drops the position ids, so padding moves GPT-2's tokens. A recurrence runs over it.
    if "Tuning" in family or family == "recurrent_gemma":
        with pytest.raises(ValueError, match="batch prompts of one length"):
            check([0, 1, 2])
    else:
        check([0, 1, 2])
        check([2, 0])
    assert routes.is_proven(unwrapped(model), "forked") == (family != "recurrent_gemma")
    assert family not in PACKED or routes.is_proven(unwrapped(model), "tree")


@pytest.mark.parametrize("family", [*CONFIGS, *ADAPTERS])
def test_looking_ahead_leaves_the_rest_of_the_generation_as_it_was(family):
    model, tokenizer = model_of(family), tiny.tokenizer()
    processor = sk.SemanticLogitsProcessor.from_model(
        model, tokenizer, LABELS, method="constrained", prune=0
    )
    inputs = tokenizer([LEAD + TEXTS[1]] * 2, return_tensors="pt")
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    unheeded = [lambda ids, scores: processor(ids, scores) is None or scores]
    plain, out = (model.generate(**inputs, logits_processor=x, **options) for x in ([], unheeded))
    assert_plain(processor.label_probs(), family, [1, 1])
    torch.testing.assert_close(out.logits, plain.logits, atol=0, rtol=0)


def test_the_monitor_refuses_a_batch_that_changes_the_frequencies():
    model, tokenizer = model_of("phi3"), tiny.tokenizer()
    monitor = sk.SemanticMonitor.from_model(model, tokenizer, tiny.WORDS)
    options = {"logits_processor": [monitor], "max_new_tokens": 1}
    model.generate(**tokenizer(TEXTS[::2], padding=True, return_tensors="pt"), **options)
    assert monitor.trace().probs.isfinite().all()
    with pytest.raises(ValueError, match="rotary frequencies"):
        model.generate(**tokenizer(TEXTS, padding=True, return_tensors="pt"), **options)


@pytest.mark.parametrize("family", ["gemma3", "qwen2_5_vl"])
def test_a_prompt_with_an_image(family):
    is_gemma, tokenizer = family == "gemma3", tiny.tokenizer()
    config = config_of(family, **{"image_token_index" if is_gemma else "image_token_id": 399})
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    prompt = [5, *[399] * 4, *tokenizer.encode(TEXTS[0])]
    image = {"pixel_values": torch.randn(1, 3, 28, 28)}
    if not is_gemma:
        image = {"pixel_values": torch.randn(16, 1176), "image_grid_thw": torch.tensor([[1, 4, 4]])}

    def with_image(inputs):
        types = "token_type_ids" if is_gemma else "mm_token_type_ids"
        return inputs | image | {types: (inputs["input_ids"] == 399).long()}

    with model.register_forward_pre_hook(lambda _, a, k: (a, with_image(k)), with_kwargs=True):
        expected = BruteForce(model, tokenizer, LABELS).probs(prompt)
    processor = sk.SemanticLogitsProcessor.from_model(
        model, tokenizer, LABELS, method="constrained", prune=0
    )
    inputs = with_image({"input_ids": torch.tensor([prompt])})
    model.generate(**inputs, logits_processor=[processor], max_new_tokens=4)
    np.testing.assert_allclose(processor.label_probs()[0], expected, rtol=2e-4)
    with pytest.raises(ValueError, match=r"cannot be run again with .*'pixel_values'"):
        model.generate(**inputs, logits_processor=[processor], max_new_tokens=4, use_cache=False)


@pytest.mark.parametrize("ignored", ["position_ids", "attention_mask"])
def test_a_model_that_drops_an_input_unannounced_is_not_packed(ignored):
    model = model_of.__wrapped__("gpt2")
    model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {ignored: None}), with_kwargs=True
    )
    assert_plain(classifier(model).predict_proba(TEXTS), "gpt2")
    assert not routes.is_proven(model, "packed")


def test_an_activated_lora_does_not_see_its_neighbours():
    import peft

    options = {
        "alora_invocation_tokens": tiny.tokenizer().encode(" it"),
        "init_lora_weights": False,
    }
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", **options)
    clf = classifier(peft.get_peft_model(model_of.__wrapped__("qwen3"), adapter))
    alone = np.concatenate([clf.predict_proba([text]) for text in TEXTS])
    np.testing.assert_allclose(clf.predict_proba(TEXTS), alone, rtol=2e-4)

    model, tokenizer = clf.engine.source.model, tiny.tokenizer()
    processor = sk.SemanticLogitsProcessor.from_model(
        model, tokenizer, LABELS, method="constrained", prune=0
    )
    inputs = tokenizer([LEAD + text for text in TEXTS], padding=True, return_tensors="pt")
    model.generate(**inputs, logits_processor=[processor], max_new_tokens=4)
    np.testing.assert_allclose(processor.label_probs(), alone, rtol=2e-4)


def test_each_row_looks_ahead_with_its_own_adapter():
    model, tokenizer = model_of("LoraConfig"), tiny.tokenizer()
    processor = sk.SemanticLogitsProcessor.from_model(
        model, tokenizer, LABELS, method="constrained", prune=0
    )
    inputs = tokenizer([LEAD + text for text in TEXTS], padding=True, return_tensors="pt")
    options = {"adapter_names": ["default", "__base__", "default"], "max_new_tokens": 1}
    model.generate(**inputs, logits_processor=[processor], **options)
    assert_plain(processor.label_probs()[::2], "LoraConfig", [0, 2])
    with model.disable_adapter():
        base = BruteForce(model, tokenizer, LABELS).probs(tokenizer.encode(LEAD + TEXTS[1]))
    np.testing.assert_allclose(processor.label_probs()[1], base, rtol=2e-4)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_memory_grows_linearly_with_a_text(family):
    config = config_of(family, max_position_embeddings=8000)
    clf, sizes = classifier(transformers.AutoModelForCausalLM.from_config(config)), []
    for n in 1000, 2000:
        with LargestTensor() as largest:
            clf.predict_proba(["what joy " * (n // 2) + "So.", "what joy"])
        sizes.append(largest.size)
    assert sizes[1] < 2.2 * sizes[0]


def test_a_text_is_cut_to_what_an_offset_and_virtual_tokens_leave():
    for family in "roberta", "PromptTuningConfig":
        result = classifier(model_of(family)).classify(["what joy " * 1000])
        assert result.truncated[0]
        assert np.isfinite(result.probs).all()


def test_a_checkpoint_with_another_head_is_refused(tmp_path):
    model = transformers.BartForSequenceClassification(config_of("bart"))
    model.save_pretrained(tmp_path)
    for given in tmp_path, model, transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path):
        with pytest.raises(ValueError, match="no language-model head"):
            classifier(given)
