"""Random text-classification models, and a tokenizer that frames texts as BERT's does."""

import copy
import functools

import torch
import transformers
from tokenizers import processors

from tests.generation import tiny
from tests.samples import LABELS

_ENCODER = {"hidden_size": 24, "intermediate_size": 24, "num_hidden_layers": 1}
_HEADS = {"num_attention_heads": 2}
_BART = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "ffn_dim")}
FAMILIES = {
    "bert": _ENCODER | _HEADS,
    "roberta": _ENCODER | _HEADS,
    "distilbert": {"dim": 24, "hidden_dim": 24, "n_layers": 1, "n_heads": 2},
    "modernbert": _ENCODER | _HEADS | {"cls_token_id": 0, "sep_token_id": 0},
    "xlnet": {"d_model": 24, "d_inner": 24, "n_layer": 1, "n_head": 2, "d_head": 12},
    "fnet": _ENCODER,
    "gpt2": {"n_embd": 24, "n_layer": 1, "n_head": 2, "pad_token_id": None},
    "qwen3": _ENCODER | _HEADS | {"num_key_value_heads": 2, "head_dim": 12},
    "bart": _BART | {"d_model": 32, "init_std": 0.3},
}


@functools.cache
def tokenizer(with_types=True):
    backend = copy.deepcopy(tiny.tokenizer().backend_tokenizer)
    backend.add_special_tokens(["[CLS]"])
    special = [(token, backend.token_to_id(token)) for token in ("[CLS]", "</s>")]
    backend.post_processor = processors.TemplateProcessing(
        "[CLS] $A </s>", "[CLS] $A </s> $B:1 </s>:1", special
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        eos_token="</s>",
        model_max_length=64,
        model_input_names=["input_ids", "attention_mask"] + ["token_type_ids"] * with_types,
    )


def model(family="bert", labels=LABELS, **settings):
    torch.manual_seed(0)
    usual = {"vocab_size": 400, "initializer_range": 0.3, "id2label": dict(enumerate(labels))}
    usual |= {"label2id": {label: number for number, label in enumerate(labels)}}
    usual |= {"pad_token_id": 1, "eos_token_id": 0, "bos_token_id": 0}
    config = transformers.AutoConfig.for_model(family, **usual | FAMILIES[family] | settings)
    return transformers.AutoModelForSequenceClassification.from_config(config).eval()


def saved(folder, **settings):
    model(**settings).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def encoder(folder):
    """One without a head, to train from."""
    model(initializer_range=0.1).bert.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)
