"""Results by name, and those of a pipeline."""

import copy
import enum
import math

import pytest
import transformers

import semkernel as sk
from tests.generation import tiny
from tests.generation.test_fields import PLAIN, fields_for
from tests.generation.tiny import TANGLED, TEXTS, assert_same, encode, generate

pytestmark = pytest.mark.filterwarnings("ignore:the model put only")


def pipeline():
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    arguments = {"model": tiny.model(), "tokenizer": tokenizer, "device": tiny.DEVICE}
    return transformers.pipeline("text-generation", **arguments, do_sample=False)


def test_results_name_the_probabilities():
    processor = tiny.processor()
    out = generate(processor, encode())
    rows = tiny.expected(), processor.label_mass(out), tiny.answers(out, encode())
    for result, probs, mass, text in zip(processor.results(out), *rows, strict=True):
        assert result.probs == pytest.approx(
            dict(zip(TANGLED, probs.tolist(), strict=True)), abs=1e-5
        )
        assert (result.prediction, result.label_mass) == (text.strip(), mass)
        assert result.expected_value is None


@pytest.mark.parametrize(
    ("labels", "numbers"),
    [
        ([1, 2, 10], [1, 2, 10]),
        (["1", "2.5", "-1"], [1, 2.5, -1]),
        (enum.IntEnum("Stars", {"anger": 1, "joy": 5}), [1, 5]),
        ([1, None, 3], [1, None, 3]),
        ([True, False], None),
        ([1, "many"], None),
        (["nan", "inf"], None),
    ],
    ids=str,
)
def test_the_expected_value(labels, numbers):
    processor = fields_for({"n": labels})
    out = generate(processor, encode(TEXTS[:1]))
    result, probs = processor.results(out)[0]["n"], processor.field_probs(out)["n"][0].tolist()
    assert result.probs == dict(zip(labels, probs, strict=True))
    if numbers is None:
        assert result.expected_value is None
    else:
        pairs = [(p, n) for p, n in zip(probs, numbers, strict=True) if n is not None]
        mean = sum(p * n for p, n in pairs) / sum(p for p, _ in pairs)
        assert result.expected_value == pytest.approx(mean)


def test_a_sequence_that_was_cut_short():
    processor = fields_for(PLAIN)
    generate(processor, encode(TEXTS[:1]), max_new_tokens=6)
    with pytest.warns(sk.SemkernelWarning, match="1 of 1 sequences ended") as caught:
        [results], objects = processor.results(), processor.parse()
    assert [each.filename for each in caught if "ended" in str(each.message)] == [__file__] * 2
    assert (objects, results["stars"].prediction) == ([None], None)
    assert math.isnan(results["stars"].expected_value)
    assert results["tone"].prediction in PLAIN["tone"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": 2},
        {"batch_size": 3},
        {"return_full_text": False},
        {"return_tensors": True, "batch_size": 2},
        {"num_beams": 2, "num_return_sequences": 2},
    ],
    ids=str,
)
def test_every_row_of_a_pipelines_call(options):
    processor, pipe = tiny.processor(), pipeline()
    pipe(TEXTS[::-1], logits_processor=[processor])
    results = pipe(TEXTS, logits_processor=[processor], **options)
    expected = tiny.expected().repeat_interleave(options.get("num_return_sequences", 1), 0)
    assert_same(processor.label_probs(results), expected)
    if options.get("batch_size") == len(TEXTS):
        assert_same(processor.label_probs(), expected)
    else:
        with pytest.raises(ValueError, match="pass the pipeline's results"):
            processor.label_probs()


def test_a_pipeline_that_is_given_chats_and_fields():
    processor, chats = fields_for(PLAIN), [[{"role": "user", "content": text}] for text in TEXTS]
    out = generate(processor, encode())
    results = pipeline()(chats, logits_processor=[processor])
    assert processor.parse(results) == processor.parse(out)
    assert_same(processor.field_probs(results), processor.field_probs(out))


def test_one_list_of_processors_may_serve_many_calls():
    pipe, processors = pipeline(), [processor := tiny.processor()]
    pipe(TEXTS[::-1], logits_processor=processors)
    assert_same(processor.label_probs(pipe(TEXTS, logits_processor=processors)), tiny.expected())
    for text, expected in zip(TEXTS, tiny.expected(), strict=True):
        pipe(text, logits_processor=processors)
        assert_same(processor.label_probs()[0], expected)
    for text in TEXTS:
        tiny.model().generate(**encode([text]), logits_processor=processors, max_new_tokens=1)
    assert_same(processor.label_probs(), tiny.expected()[-1:])


def test_a_pipeline_that_cuts_its_prompts():
    processor, texts = tiny.processor(), [text * 9 for text in TEXTS]
    pipe, cut = pipeline(), {"truncation": True, "tokenizer_encode_kwargs": {"max_length": 9}}
    found = processor.label_probs(pipe(texts, logits_processor=[processor], **cut))
    expected = [tiny.oracle().probs(tiny.tokenizer().encode(text)[:9]) for text in texts]
    assert_same(list(found), expected)


def test_a_part_of_results_without_their_prompts_is_refused():
    processor = tiny.processor(("joy",))
    for part in pipeline()(TEXTS, logits_processor=[processor], return_full_text=False):
        with pytest.raises(ValueError, match="not the results of the latest call"):
            processor.label_probs(part)


def test_other_results_are_refused():
    processor, pipe = tiny.processor(("joy",)), pipeline()  # so that only the prompts differ
    earlier = pipe(TEXTS[::-1], logits_processor=[processor])
    results = pipe(TEXTS, logits_processor=[processor], batch_size=2)
    for other in earlier, results[::-1], results[1:], results * 2, [{"generated_text": "fear"}]:
        with pytest.raises(ValueError, match="not the results of the latest call"):
            processor.label_probs(other)
