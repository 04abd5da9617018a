"""`after` and `budget`."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import semkernel as sk
from semkernel.generation.phrase import Phrase
from tests.conftest import GPT2, SMOL, T5, load_model
from tests.generation import tiny
from tests.generation.tiny import TANGLED, TEXTS, assert_same, encode, generate, scripted

pytestmark = pytest.mark.filterwarnings("ignore:the model put only")


def check_answers(processor, out, inputs, phrase, texts=TEXTS, kind="qwen3"):
    """Each row has a label after its first phrase, and that place's probabilities."""
    tokenizer, rows, thoughts = tiny.tokenizer(), tiny.new_tokens(out, inputs, kind), []
    for number, (row, probs) in enumerate(
        zip(rows, processor.label_probs(out, inputs), strict=True)
    ):
        start = next(n for n in range(len(row)) if phrase in tokenizer.decode(row[:n]))
        while phrase.endswith(">") and tokenizer.decode(row[start]) in ("\n", "\n\n"):
            start += 1
        assert tokenizer.decode(row[start : row.index(0)]).strip() in TANGLED
        prompt = tokenizer.encode(texts[number * len(texts) // len(rows)])
        assert_same(probs, tiny.oracle(kind=kind).probs(prompt, row[:start]))
        thoughts.append(tokenizer.decode(row[:start]))
    return thoughts


@pytest.mark.parametrize("num_beams", [1, 3])
def test_after_waits_for_the_phrase_in_generated_text(num_beams):
    texts, scripts = ["Label: joy"] * 3, ["Label:", " So. La Label:", " I found it.\n\n**Label:**"]
    processor, inputs = tiny.processor(after="Label: "), encode(texts)
    say = scripted(inputs, scripts)
    out = generate(processor, inputs, first=say, num_beams=num_beams, max_new_tokens=30)
    assert check_answers(processor, out, inputs, "Label:", texts) == scripts


def test_a_row_without_the_phrase_gets_nan_and_a_warning():
    processor, inputs = tiny.processor(after="Label:"), encode()
    say = scripted(inputs, [" joy" * 9, "Label:", " joy</s>"])
    out = generate(processor, inputs, first=say, max_new_tokens=9)
    for arguments in (out,), ():
        with pytest.warns(sk.SemkernelWarning, match="2 of 3 sequences .* `budget`"):
            probs = processor.label_probs(*arguments)
        assert probs.isnan().all(-1).tolist() == [True, False, True]


def test_scores_are_untouched_before_the_phrase():
    options = {"max_new_tokens": 8, "do_sample": True}
    free = generate(lambda _, scores: scores, encode(), **options)
    assert generate(tiny.processor(after="Label:"), encode(), **options).equal(free)


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("qwen3", mode) for mode in tiny.BATCHED + tiny.ASSISTED] + [("t5", "beams")],
)
def test_a_budget_leaves_no_row_without_a_label(kind, mode):
    texts, _ = tiny.texts_for(mode)
    processor, inputs = tiny.processor(kind=kind, after="Label:", budget=5), encode(texts, kind)
    out = generate(processor, inputs, kind, **tiny.decoding(mode))
    check_answers(processor, out, inputs, "Label:", texts, kind)
    assert_same(processor.label_probs(), processor.label_probs(out, inputs))


@pytest.mark.parametrize("mode", tiny.ASSISTED)
def test_a_draft_of_the_phrase_counts_only_if_it_is_kept(mode):
    texts = ["So. Label: joy So."]
    processor, inputs = tiny.processor(after="Label:"), encode(texts)
    say = scripted(inputs, [" So. I lost So. Label:"])
    out = generate(processor, inputs, first=say, max_new_tokens=30, **tiny.decoding(mode))
    assert check_answers(processor, out, inputs, "Label:", texts) == [" So. I lost So. Label:"]


def test_the_phrase_is_written_when_the_budget_is_spent_or_the_model_would_stop():
    processor, inputs = tiny.processor(after="So. Label:", budget=5), encode(TEXTS + TEXTS[:1])
    scripts = [" joy" * 9, " joy</s>", " joy joy joy\nSo", "So. Label:"]
    out = generate(processor, inputs, first=scripted(inputs, scripts))
    assert check_answers(processor, out, inputs, "So. Label:", TEXTS + TEXTS[:1]) == [
        " joy joy joy joy joy\nSo. Label:",
        " joy So. Label:",
        " joy joy joy\nSo. Label:",
        "So. Label:",
    ]


def test_a_model_that_begins_the_phrase_by_itself_stays_free():
    processor, inputs = tiny.processor(after="So. Label:", budget=4), encode()
    out = generate(processor, inputs, first=scripted(inputs, [" So. joy joy"]))
    assert check_answers(processor, out, inputs, "So. Label:") == [" So. joy joy\nSo. Label:"] * 3


@pytest.mark.parametrize("mode", tiny.BATCHED + tiny.ASSISTED)
def test_a_model_that_would_stop_writes_the_whole_phrase(mode):
    texts, sources = tiny.texts_for(mode)
    processor, inputs = tiny.processor(after="So. Label:", budget=9), encode(texts)
    out = generate(processor, inputs, first=scripted(inputs, [" joy</s>"]), **tiny.decoding(mode))
    thoughts = check_answers(processor, out, inputs, "So. Label:", texts)
    assert thoughts == [" joy So. Label:"] * len(sources)


def test_max_new_tokens_includes_the_budget():
    none, some = (tiny.processor(after="Label:", budget=budget) for budget in (0, 200))
    assert some.max_new_tokens == none.max_new_tokens + 200
    assert check_answers(none, generate(none, encode()), encode(), "Label:") == ["\nLabel:"] * 3


@pytest.mark.parametrize("num_beams", [1, 2])
def test_a_thinking_model_may_leave_a_line_after_its_thoughts(num_beams):
    processor, inputs = tiny.processor(after="</think>", budget=6), encode()
    scripts = ["<think> joy</think>\n\n", "<think></think> card", "<think>" + " joy" * 5]
    out = generate(processor, inputs, first=scripted(inputs, scripts), num_beams=num_beams)
    assert check_answers(processor, out, inputs, "</think>") == [
        "<think> joy</think>\n\n",
        "<think></think>",
        "<think> joy joy joy joy joy\n</think>",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 5}, "budget needs the text"),
        ({"after": "Label:", "budget": -1}, "budget must be a number"),
        ({"after": "Label:", "budget": 2.5}, "budget must be a number"),
        ({"after": "Label:", "budget": True}, "budget must be a number"),
        ({"after": " "}, "after must be some text"),
    ],
    ids=str,
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        tiny.processor(**options)


PIECES = st.sampled_from(["a", "b", " ", "\n", "Label", ":", "é", "答", "joy"])


@settings(max_examples=60)
@given(st.lists(PIECES, min_size=1, max_size=4), st.lists(PIECES, max_size=12), st.data())
def test_the_phrase_is_found_wherever_a_search_of_the_text_finds_it(parts, others, data):
    text, tokenizer = "".join(parts).strip(" ") or "a", tiny.tokenizer()
    phrase = Phrase(text, tokenizer, len(tokenizer), [0], budget=0)
    others.insert(data.draw(st.integers(0, len(others))), text[: data.draw(st.integers(0, 20))])
    state, found, tokens = 0, len(phrase.transitions), []
    script = tokenizer.encode("".join(others))
    for step in range(len(script) + phrase.most_steps):
        tokens.append(script[step] if step < len(script) else phrase.forced[state])
        state = phrase.transitions[state, tokens[-1]]
        assert (state == found) == (text in tokenizer.decode(tokens))
        if state == found:
            break
    assert state == found


@pytest.mark.hub
@pytest.mark.parametrize("name", [SMOL, GPT2, T5])
def test_real_tokenizers_write_the_phrase(name):
    tokenizer = load_model(name)[1]
    phrase = Phrase("Final answer:", tokenizer, len(tokenizer), [tokenizer.eos_token_id], budget=0)
    state, tokens = 0, tokenizer.encode("Hm.", add_special_tokens=False)
    while state < len(phrase.transitions):
        tokens.append(phrase.forced[state])
        state = phrase.transitions[state, tokens[-1]]
    text = "Hm. Final answer:" if name == T5 else "Hm.\nFinal answer:"
    assert tokens == tokenizer.encode(text, add_special_tokens=False)
