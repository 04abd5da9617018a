"""The bodies of requests and responses. System One's follow typesafe-sdk's schema."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue, field_validator

from semkernel.engine.predictions import Note
from semkernel.serving.limits import MAX_QUESTIONS, MAX_TEXTS

Content = str | dict[str, JsonValue] | list[JsonValue]


class _Asking(BaseModel):
    # A mistyped `instructions` would otherwise get a sure answer to no question.
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    instructions: Content | None = None


class NoulQuestion(_Asking):
    """Yes or no. The criteria may say what each means."""

    type: Literal["noul"]
    criteria: dict[Literal["true", "false"], Content | None] | None = None


class ChoiceQuestion(_Asking):
    """One of some options, each with its meaning or null."""

    type: Literal["choice"]
    criteria: dict[str, Content | None]


class ScoreQuestion(_Asking):
    """One of some levels, from the lowest."""

    type: Literal["score"]
    criteria: list[Content]


AnyQuestion = Annotated[NoulQuestion | ChoiceQuestion | ScoreQuestion, Field(discriminator="type")]


class SystemOneRequest(BaseModel):
    model: str = Field(description="Any name: the server has one model.", examples=["any"])
    state: Content = Field(examples=["You charged me twice."])
    questions: dict[str, AnyQuestion] = Field(
        min_length=1,
        max_length=MAX_QUESTIONS,
        examples=[{"money": {"type": "noul", "instructions": "Is this about a payment?"}}],
    )
    assets: None = Field(None, description="Images are not read.")

    @field_validator("assets", mode="before")
    @classmethod
    def _has_no_images(cls, assets: object) -> None:
        if assets:
            raise ValueError("images are not read")


class NoulAnswer(BaseModel):
    type: Literal["noul"]
    noul: float = Field(description="The probability of yes.")


class _Weighed(BaseModel):
    probabilities: dict[str, float]
    confidence: float = Field(description="1 for certainty, and 0 for even probabilities.")


class ChoiceAnswer(_Weighed):
    type: Literal["choice"]
    choice: str


class ScoreAnswer(_Weighed):
    type: Literal["score"]
    score: float = Field(description="The expected level, from 0.")
    legend: dict[str, Content]


class Usage(BaseModel):
    input_tokens: int = Field(description="Of all the questions' prompts.")
    output_tokens: int = Field(description="0, since nothing is generated.")


class SystemOneResponse(BaseModel):
    model: str
    answers: dict[str, NoulAnswer | ChoiceAnswer | ScoreAnswer]
    usage: Usage
    notes: dict[str, list[Note]] = Field(description="For the answers to treat with care.")


class ClassifyRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")  # or `labels` would seem to have been heeded

    texts: list[str | dict[str, JsonValue] | None] = Field(
        max_length=MAX_TEXTS,
        description="Strings, or objects with the classifier's columns.",
        examples=[["You charged me twice."]],
    )


class RowResult(BaseModel):
    prediction: str | list[str] | None = Field(
        description="A label, or a list from a multi-label classifier. If null, see the notes."
    )
    confidence: float | None
    probabilities: dict[str, float] = Field(description="From the likeliest label down.")
    notes: list[Note]


class ClassifyResponse(BaseModel):
    model: str
    results: list[RowResult]


class ListedModel(BaseModel):
    name: str
    description: str
    release_date: str = Field(description="The day on which the server started.")


class ModelList(BaseModel):
    models: list[ListedModel]
