import pytest
import torch

from semkernel.scoring.paths import FirstTokens, path_scores
from semkernel.scoring.spellings import Spellings
from semkernel.scoring.text import TextEncoder
from tests.conftest import GPT2, SMOL, T5, load_model

pytestmark = pytest.mark.hub


def spell(name, labels):
    model, tokenizer = load_model(name)
    return Spellings(tokenizer, labels, model.config.vocab_size)


def own_pieces(name, labels):
    return [
        load_model(name)[1].convert_ids_to_tokens(ids) for ids in spell(name, labels).own_tokens
    ]


def test_space_and_case_variants_count_for_the_label():
    assert {"Ġpositive", "positive", "ĠPositive", "Positive"} <= set(
        own_pieces(SMOL, ["positive"])[0]
    )
    assert {"▁positive", "▁Positive"} <= set(own_pieces(T5, ["positive"])[0])


@pytest.mark.parametrize(
    ("name", "labels", "expected"),
    [
        (SMOL, ["card arrival", "card linking"], [[], []]),
        (SMOL, ["spam", "spam link"], [[], []]),
        (SMOL, ["1", "2"], [["1"], ["2"]]),
        (SMOL, ["正面", "负面"], [[], []]),
    ],
)
def test_shared_and_meaningless_first_tokens_gather_no_neighbours(name, labels, expected):
    assert own_pieces(name, labels) == expected


@pytest.mark.parametrize("name", [SMOL, GPT2, T5])
def test_no_marker_or_short_fragment_stands_for_a_label(name):
    spellings = spell(name, ["fear", "amusement", "disgust", "disappointment", "automatic top up"])
    pieces = [spellings.piece(token) for ids in spellings.own_tokens for token in ids]
    assert pieces
    assert min(map(len, pieces)) >= 4


def test_labels_that_differ_in_case_keep_their_own_spelling():
    upper, lower = own_pieces(SMOL, ["US", "us"])
    assert "ĠUS" in upper
    assert "Ġus" in lower
    assert not set(upper) & set(lower)


@pytest.mark.parametrize(
    ("name", "labels", "error", "message"),
    [
        (T5, ["正面", "ok"], ValueError, "no tokens for '正面'"),
        (T5, ["a b", "a  b"], ValueError, "'a b' and 'a  b' tokenise alike"),
        (SMOL, {"x": ["good"], "y": ["bad", "good"]}, ValueError, "both 'x' and 'y'"),
        (SMOL, ["a", "a"], ValueError, "'a' is given twice"),
        (SMOL, ["a", " "], ValueError, "characters"),
        (SMOL, {"a": []}, ValueError, "'a' has no words"),
        (SMOL, [], ValueError, "got 0"),
        (SMOL, "joy", TypeError, "list of names"),
        (SMOL, [b"a", b"b"], TypeError, "a string"),
    ],
)
def test_labels_that_cannot_work_are_named(name, labels, error, message):
    with pytest.raises(error, match=message):
        spell(name, labels)


def test_the_shorter_label_loses_the_longer_ones_share():
    spellings, tokenizer = spell(GPT2, ["spam", "spam link"]), load_model(GPT2)[1]
    spam, link = tokenizer.encode(" spam link")

    def log_probs(token, probability):
        row = torch.zeros(1, spellings.vocab)
        row[0, token], row[0, 0] = probability, 1 - probability
        return row.log()

    firsts = FirstTokens.of([spellings], log_probs(spam, 0.5))
    [found] = path_scores([firsts], lambda _: log_probs(link, 0.8), 0)
    assert found[0].exp().tolist() == pytest.approx([0.1, 0.4])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (SMOL, "a<|im_end|>b <|endoftext|>"),
        (T5, "a</s>b <extra_id_0> ＜/s＞"),
        (GPT2, "<|endoftext|>"),
    ],
)
def test_text_never_becomes_a_control_token(name, text):
    tokenizer = load_model(name)[1]
    control = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id} | {tokenizer.eos_token_id}
    assert control & set(tokenizer.encode(text, add_special_tokens=False))
    ids = TextEncoder(tokenizer).encode(text)
    assert not control & set(ids)
    assert name == T5 or tokenizer.decode(ids) == text
