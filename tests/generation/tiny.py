"""Random models with a tokenizer of some 400 tokens. They run on the GPU, if there is one."""

import contextlib
import functools

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import semkernel as sk
from tests.scoring.brute_force import BruteForce

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WORDS = ("joy", "anger", "fear")
TANGLED = ("joy", "card lost", "card found", "card")
TEXTS = ["I lost my card and found it", "what joy", "the anger of fear"]
_CORPUS = [
    *TEXTS,
    *WORDS,
    " Joy So. Label",
    "So.\n\nLabel: **Label:**",
    '{"tone": "calm", "sure": true}',
]

_LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
_BART = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 32}.items()
}
_SIZES = {
    "qwen3": {"hidden_size": 32, "intermediate_size": 64, "head_dim": 16, **_LAYERS},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 2},
    "t5": {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2},
    "bart": {"d_model": 32, "init_std": 0.2, "forced_eos_token_id": None, **_BART},
}
SEQ2SEQ = ("t5", "bart")


@functools.cache
def tokenizer():
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["</s>", "<pad>"], initial_alphabet=alphabet)
    bpe.train_from_iterator(_CORPUS, trainer)
    bpe.add_tokens(["<think>", "</think>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, eos_token="</s>", pad_token="<pad>", padding_side="left"
    )


def model(kind="qwen3", vocab=400, seed=0):
    """The same object however it is asked for, since a processor watches one model."""
    return _model(kind, vocab, seed)


@functools.cache
def _model(kind, vocab, seed):
    """With weights large enough that every token of a prompt moves the answer."""
    torch.manual_seed(seed)
    ids = {"bos_token_id": None, "eos_token_id": 0, "pad_token_id": 1}
    ids |= {"decoder_start_token_id": 1} if kind in SEQ2SEQ else {"initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=vocab, **ids, **_SIZES[kind])
    auto = "AutoModelForSeq2SeqLM" if kind in SEQ2SEQ else "AutoModelForCausalLM"
    return getattr(transformers, auto).from_config(config).to(DEVICE).eval()


@functools.cache
def processor(labels=TANGLED, kind="qwen3", **options):
    arguments = model(kind), tokenizer(), labels
    return sk.SemanticLogitsProcessor.from_model(*arguments, prune=0, **options)


@functools.cache
def oracle(labels=TANGLED, kind="qwen3", method="auto", tau=None):
    return BruteForce(model(kind), tokenizer(), labels, method, tau)


@functools.cache
def expected(labels=TANGLED, kind="qwen3"):
    """For each of the texts alone."""
    return torch.stack([oracle(labels, kind).probs(tokenizer().encode(text)) for text in TEXTS])


def encode(texts=TEXTS, kind="qwen3", side=None):
    side = side or ("right" if kind in SEQ2SEQ else "left")
    return tokenizer()(texts, padding=True, padding_side=side, return_tensors="pt").to(DEVICE)


def generate(processor, inputs, kind="qwen3", first=(), **options):
    torch.manual_seed(0)
    options.setdefault("max_new_tokens", getattr(processor, "max_new_tokens", 6))
    return model(kind).generate(**inputs, logits_processor=[*first, processor], **options)


def new_tokens(out, inputs, kind="qwen3"):
    start = 1 if kind in SEQ2SEQ else inputs["input_ids"].shape[1] if "input_ids" in inputs else 0
    return getattr(out, "sequences", out)[:, start:].tolist()


def answers(out, inputs, kind="qwen3"):
    """Each sequence's text before its end, which it must have."""
    return [tokenizer().decode(row[: row.index(0)]) for row in new_tokens(out, inputs, kind)]


def scripted(inputs, scripts, kind="qwen3"):
    """Makes each prompt's rows say a script, in place of the model's own reasoning."""
    start = 1 if kind in SEQ2SEQ else inputs["input_ids"].shape[1]
    scripts = [tokenizer().encode(script) for script in scripts]

    def say(input_ids, scores):
        scores, step = scores.clone(), input_ids.shape[1] - start
        for row in range(len(scores)):
            if step < len(script := scripts[row * len(scripts) // len(scores)]):
                scores[row] = -torch.inf
                scores[row, script[step]] = 0
        return scores

    return [say]


def decoding(name):
    """`generate`'s options. The last two take one prompt at a time."""
    hot = {"do_sample": True, "temperature": 5.0, "top_k": 3, "top_p": 0.9}
    return {
        "greedy": {},
        "sampling": {**hot, "num_return_sequences": 3},
        "penalties": {"repetition_penalty": 3.0, "no_repeat_ngram_size": 1},
        "beams": {"num_beams": 3, "num_return_sequences": 2, "repetition_penalty": 2.0},
        "sampled beams": {"num_beams": 3, "do_sample": True},
        "many beams": {"num_beams": 40, "num_return_sequences": 2},
        "assistant": {"assistant_model": model(seed=1), "repetition_penalty": 2.0},
        "lookup": {"prompt_lookup_num_tokens": 3},
    }[name]


BATCHED = ["greedy", "sampling", "penalties", "beams", "sampled beams", "many beams"]
ASSISTED = ["assistant", "lookup"]


def texts_for(mode):
    """The texts that a mode can take at once, and the number of each returned sequence's."""
    texts = TEXTS[:1] if mode in ASSISTED else TEXTS
    repeats = decoding(mode).get("num_return_sequences", 1)
    return texts, [number for number in range(len(texts)) for _ in range(repeats)]


@contextlib.contextmanager
def passes_of(model):
    """Lists how many tokens each row was fed, in each forward pass."""
    lengths = []

    def note(_, args, kwargs):
        ids = kwargs.get("decoder_input_ids", kwargs.get("input_ids"))
        lengths.append((args[0] if ids is None else ids).shape[1])

    with model.register_forward_pre_hook(note, with_kwargs=True):
        yield lengths


def assert_same(actual, expected):
    options = {"atol": 1e-5, "rtol": 0, "equal_nan": False, "check_device": False}
    torch.testing.assert_close(actual, expected, **options)
