"""Pydantic models and JSON schemas as the fields."""

import datetime
import enum
import json
from typing import Annotated, Literal

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasPath,
    BaseModel,
    ConfigDict,
    Field,
    create_model,
    field_validator,
)

import semkernel as sk
from semkernel.generation.json_string import StringField, StringGrammar, StringSpec
from semkernel.generation.states import End
from semkernel.generation.token_bytes import token_bytes
from tests.conftest import GPT2, SMOL, load_model
from tests.generation import tiny
from tests.generation.test_fields import fields_for
from tests.generation.tiny import TEXTS, assert_same, encode, generate
from tests.scoring.brute_force import brute_force_field

pytestmark = pytest.mark.filterwarnings(
    "ignore:the model put only", "ignore:in . of .* ended early"
)

Team = enum.Enum("Team", {"PAYMENTS": "payments", "CARDS": "cards"})


class Ticket(BaseModel):
    why: str = Field(min_length=3, max_length=12)
    team: Team
    tone: Literal["calm", "joy"] | None = None
    stars: int = Field(gt=0, le=3, alias="Stars")
    sure: bool
    note: str | None = Field(max_length=5)


LABELS = {
    "team": ["payments", "cards"],
    "tone": ["calm", "joy", None],
    "Stars": [1, 2, 3],
    "sure": [True, False],
    "note": [str, None],
}


def test_a_model_its_schema_and_its_properties_give_the_same_fields():
    schema = Ticket.model_json_schema()
    assert fields_for(Ticket).labels == LABELS | {"team": list(Team)}
    assert fields_for(json.loads(json.dumps(schema))).labels == LABELS
    with pytest.raises(ValueError, match=r"field 'team': .* pass the whole schema"):
        fields_for(schema["properties"])
    del schema["properties"]["team"]
    assert fields_for(schema["properties"]).labels == dict([*LABELS.items()][1:])


def test_types_in_a_mapping_and_other_aliases():
    fields = {"a b": bool, "c": Team | None, "d": str | None, "e": str, "f": Team}
    expected = {"a b": [True, False], "c": [*Team, None], "d": [str, None], "f": [*Team]}
    assert fields_for(fields).labels == expected
    with pytest.raises(ValueError, match="field 'a b': the type 'number'"):
        fields_for({"a b": float})
    aliased = create_model("A", x=(Team, Field(validation_alias=AliasChoices("y", "z"))))
    assert fields_for(aliased).labels == {"y": [*Team]}


def test_keys_and_labels_may_be_named_like_a_schemas_keywords():
    fields = {"type": ["string", "object"], "properties": {"title": "name", "type": "kind"}}
    assert fields_for(fields).labels == {key: list(labels) for key, labels in fields.items()}


@pytest.mark.parametrize("mode", tiny.BATCHED[:-1] + tiny.ASSISTED)
def test_every_way_of_decoding_writes_a_valid_object(mode):
    processor, inputs = fields_for(Ticket), encode(tiny.texts_for(mode)[0])
    out = generate(processor, inputs, **tiny.decoding(mode))
    expected = list(map(Ticket.model_validate_json, tiny.answers(out, inputs)))
    assert processor.parse(out) == processor.parse() == expected
    if mode in ("greedy", "penalties", *tiny.ASSISTED):
        for ticket, results in zip(expected, processor.results(), strict=True):
            chosen = [ticket.team, ticket.tone, ticket.stars, ticket.sure]
            chosen.append(None if ticket.note is None else str)
            assert [result.prediction for result in results.values()] == chosen


def test_a_labels_probabilities_are_given_the_string_before_it():
    fields = {"why": {"type": "string", "maxLength": 9}, "tone": {"enum": ["calm", "joy"]}}
    processor, inputs, tokenizer = fields_for(fields), encode(), tiny.tokenizer()
    out = generate(processor, inputs, do_sample=True)
    scaffold = tokenizer.encode(' "tone": "')
    for text, row, probs in zip(
        TEXTS, tiny.new_tokens(out, inputs), processor.field_probs()["tone"], strict=True
    ):
        end = next(n for n in range(len(row)) if row[n : n + len(scaffold)] == scaffold)
        arguments = (
            tiny.model(),
            tokenizer,
            tokenizer.encode(text),
            {"a": [1], "tone": ["calm", "joy"]},
        )
        expected = brute_force_field(
            *arguments, {"a": 1}, "tone", method="auto", before=row[:end] + scaffold
        )
        assert_same(probs, expected[0])


def test_an_optional_strings_probabilities():
    processor = fields_for({"a": {"type": ["string", "null"], "maxLength": 2}})
    generate(processor, encode(TEXTS[:1]))
    tokenizer, oracle = tiny.tokenizer(), tiny.oracle()
    prompt, totals = tokenizer.encode(TEXTS[0]), []
    for values in ['"'], ["null", "Null", "NULL"]:
        spelled = [tokenizer.encode('{"a": ' + value) for value in values]
        steps = [oracle._log_probs(prompt, (), x)[range(len(x)), x] for x in spelled]
        totals.append(sum(each.sum().exp() for each in steps))
    assert_same(processor.field_probs()["a"][0], (torch.stack(totals) / sum(totals)).float())


def test_a_string_is_what_the_model_would_write():
    processor, inputs = fields_for({"a": str, "b": [1, 2]}), encode(TEXTS[:1])
    for ending in '",', '"', '"}', "\n", "</s>":
        say = tiny.scripted(inputs, ['{"a": " joy \\"é答\\u00e9\\n' + ending])
        assert processor.parse(generate(processor, inputs, first=say))[0]["a"] == ' joy "é答é\n'


@pytest.mark.parametrize("spare", [0, 9, 60])
def test_strings_end_in_time_for_the_object_to_be_whole(spare):
    processor = fields_for({"a": str, "b": {"type": "string", "minLength": 4}, "c": [1, 2]})
    steps = processor.max_new_tokens - 2 * 256 + spare
    endless = [
        lambda _, scores: torch.eye(400).to(scores)[tiny.tokenizer().encode(" joy")] * 99 + scores
    ]
    out = generate(processor, encode(), first=endless, max_new_tokens=steps)
    with pytest.warns(sk.SemkernelWarning, match="in 3 of 3 sequences a string was ended early"):
        objects = processor.parse(out)
    for written in objects:
        assert written["a"].count(" joy") == spare // 2
        assert written["b"].count("joy") >= max(1, spare // 2)


@pytest.mark.filterwarnings("error:in . of .* ended early")
def test_max_new_tokens_is_enough_for_characters_of_several_tokens():
    processor, inputs = fields_for({"a": {"type": "string", "maxLength": 3}}), encode(TEXTS[:1])
    say = tiny.scripted(inputs, ['{"a": "😍答😡答'])
    assert processor.parse(generate(processor, inputs, first=say)) == [{"a": "😍答😡"}]


@pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
@pytest.mark.parametrize(
    "limit", [{}, {"max_length": 30}, *({"max_new_tokens": n} for n in range(9, 18))], ids=str
)
def test_a_string_ends_within_any_limit_whatever_it_has_begun(limit):
    processor, inputs = fields_for({"a": str}), encode(TEXTS[:2])
    say = tiny.scripted(inputs, ['{"a": "' + "😍" * 9, '{"a": "' + "\\u00e9" * 9])
    out = tiny.model().generate(**inputs, logits_processor=[*say, processor], **limit)
    assert [json.loads(text) for text in tiny.answers(out, inputs)] == processor.parse(out)


LENGTHS = st.tuples(st.integers(0, 4), st.integers(0, 6)).map(lambda x: (x[0], sum(x)))
KINDS = LENGTHS.map(lambda x: Annotated[str, Field(min_length=x[0], max_length=x[1])])
KINDS |= st.sampled_from([bool, Team, Literal[1, "a", "a b"], Annotated[int, Field(ge=-1, le=11)]])


@settings(max_examples=15)
@given(st.lists(KINDS | KINDS.map(lambda kind: kind | None), min_size=1, max_size=3))
def test_any_model_validates_whatever_is_drawn(kinds):
    model = create_model("Any", **{f"f{i}": (kind, ...) for i, kind in enumerate(kinds)})
    processor, hot = fields_for(model, method="constrained"), {"temperature": 99.0, "top_k": 0}
    out = generate(processor, encode(), do_sample=True, num_return_sequences=8, **hot)
    assert list(map(model.model_validate_json, tiny.answers(out, encode()))) == processor.parse()
    assert "\ufffd" not in "".join(tiny.answers(out, encode()))


BYTES = st.sampled_from(
    b'"\\\\uuuadD07n/ \n\x7f\x80\x8f\x90\x9f\xa0\xbf\xc1\xc2\xe0\xe1\xed\xf0\xf4\xf5'
)


@pytest.fixture(scope="module")
def grammar():
    return StringGrammar(tiny.tokenizer(), 400, [0])


@settings(max_examples=300)
@given(
    st.lists(BYTES, max_size=6).map(bytes)
    | st.text(max_size=4).map(lambda x: json.dumps(x, ensure_ascii=False)[1:-1].encode())
)
def test_the_grammar_takes_what_pythons_json_takes(grammar, data):
    token_of = {piece: token for token, piece in enumerate(token_bytes(tiny.tokenizer(), 400))}
    state = StringField(grammar, StringSpec(), "}", End.DONE, 0, 0).opened(None)
    for byte in data:
        state = state.after(token_of[bytes([byte])])
    try:
        expected = len(json.loads(f'"{data.decode()}"').encode().decode())
    except ValueError:
        expected = None
    is_whole = state.after(token_of[b'"']).after(token_of[b"}"]) is End.DONE
    assert (state.n_chars if is_whole else None) == expected


class Checked(BaseModel):
    name: str

    @field_validator("name")
    @classmethod
    def has_a_space(cls, name):
        return name.split()[1]


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (int, "field 'x': an integer needs a minimum and a maximum"),
        (Annotated[int, Field(ge=0, le=10**30)], "field 'x': .* at most 128 values"),
        (Annotated[int, Field(ge=2, le=1)], "field 'x': it allows no value"),
        (float, "field 'x': the type 'number'"),
        (list[Team], "field 'x': the type 'array'"),
        (Ticket, "field 'x': the type 'object'"),
        (datetime.date, "field 'x': 'format'"),
        (Annotated[str, Field(pattern="a+")], "field 'x': 'pattern'"),
        (str | bool, "field 'x': a free string can be joined only with null"),
        (Literal[Team.CARDS, Team.PAYMENTS], "field 'x': the model rejects"),
        (
            Annotated[bool, Field(validation_alias=AliasPath("x", 0))],
            "field 'x': the model rejects",
        ),
        (object, "field 'x': it has no type"),
        (Annotated[str, AfterValidator(str.upper)] | None, "the validator upper"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_cannot_be_promised_is_refused_by_name(kind, message):
    with pytest.raises(ValueError, match=message):
        fields_for(create_model("Bad", x=(kind, ...)))


def test_checks_that_a_schema_does_not_show():
    with pytest.raises(ValueError, match="Checked has the validator has_a_space"):
        fields_for(Checked)
    assert fields_for(Checked.model_json_schema()).labels == {}
    config = ConfigDict(str_strip_whitespace=True, use_enum_values=True)
    with pytest.raises(ValueError, match="strip_whitespace"):
        fields_for(create_model("A", __config__=config, x=(str, Field(min_length=1))))
    assert fields_for(create_model("B", __config__=config, x=(str, ...), y=(Team, ...))).labels


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"type": "integer", "exclusiveMinimum": -4, "maximum": 4.5, "multipleOf": 3}, [-3, 0, 3]),
        ({"oneOf": [{"const": "a"}, {"type": "boolean"}]}, ["a", True, False]),
        ({"type": "integer", "enum": [1, True, "a"]}, [1]),
        ({"allOf": [{"$ref": "#/definitions/a"}], "description": "…"}, ["b"]),
        ({"$ref": "#/properties/x"}, "refers to itself"),
        ({"enum": ["a", "bb"], "maxLength": 1}, "'maxLength' is not supported"),
        ({"type": "string", "minLength": 2, "maxLength": 1}, "no string has"),
        ({"type": "string", "not": {"const": "a"}}, "'not' is not supported"),
        ({"type": "string", "oneOf": [{"const": "a"}, {"const": 1}]}, ["a"]),
        ({"type": "boolean", "nullable": True}, [True, False, None]),
        ({"type": "integer", "minimum": 1, "maximum": 3, "exclusiveMinimum": True}, "draft 4"),
        (True, "must be a mapping"),
    ],
    ids=str,
)
def test_schemas_of_other_tools(schema, expected):
    whole = {"type": "object", "properties": {"x": schema}, "definitions": {"a": {"enum": ["b"]}}}
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=f"field 'x': .*{expected}"):
            fields_for(whole)
    else:
        assert fields_for(whole).labels == {"x": expected}


@pytest.mark.hub
@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_a_real_model_copies_a_string_and_ends_it(name):
    model, tokenizer = load_model(name)
    kinds = {"why": (str, ...), "team": (Team, ...), "end": (str, Field(max_length=7))}
    note = create_model("Note", **kinds)
    processor = sk.SemanticFieldsProcessor.from_model(model, tokenizer, note)
    line = '{"why": "Café \\"Noir\\" charged me twice.", "team": "payments", "end": "Thank you."}\n'
    inputs = tokenizer(line * 3, return_tensors="pt")
    model.generate(**inputs, logits_processor=[processor], max_new_tokens=processor.max_new_tokens)
    [written] = processor.parse()
    assert (written.why, written.team) == ('Café "Noir" charged me twice.', Team.PAYMENTS)
    assert written.end.startswith("Thank")
