"""The schemas of the servers' replies. Fields that are not named here are ignored."""

from typing import Annotated, TypeVar

from pydantic import BaseModel, Field

_T = TypeVar("_T")
_Some = Annotated[list[_T], Field(min_length=1)]
_LogProb = Annotated[float, Field(le=0.02)] | None  # with room for rounding; JSON has no -inf
_Size = Annotated[int, Field(ge=0)] | None


class _Meta(BaseModel):
    n_vocab: _Size = None
    n_embd: _Size = None
    n_ctx: _Size = None


class Listed(BaseModel):
    """A model that the server offers."""

    id: str
    owned_by: str | None = None
    root: str | None = None
    parent: str | None = None  # of a LoRA adapter
    max_model_len: _Size = None
    max_input_tokens: _Size = None  # LiteLLM's
    meta: _Meta | None = None  # llama.cpp's

    def contexts(self) -> list[int]:
        """Gives each limit on a prompt's length that is stated."""
        stated = self.max_model_len, self.max_input_tokens, self.meta and self.meta.n_ctx
        return [n for n in stated if isinstance(n, int) and n]


class Listing(BaseModel):
    """The reply of `/v1/models`."""

    data: list[Listed]


class Token(BaseModel):
    """A token with its log-probability. Servers name it by id, by text or by bytes."""

    logprob: _LogProb
    id: int | None = None
    token: str = ""
    bytes: list[Annotated[int, Field(ge=0, le=255)]] | None = None


class _Position(Token):
    logprob: _LogProb = None
    top_logprobs: _Some[Token]


class _Logprobs(BaseModel):
    content: _Some[_Position] | None = None  # as for a chat
    top_logprobs: _Some[dict[str, _LogProb] | None] | None = None


class _Candidate(BaseModel):
    logprobs: _Logprobs | None = None


class Completion(BaseModel):
    """The reply of `/v1/completions`."""

    choices: list[_Candidate]

    def tokens(self, was_forced: bool) -> list[Token]:
        """Lists the top tokens, and any that the server was made to write."""
        found = self.choices[0].logprobs if self.choices else None
        if found and found.content:
            step = found.content[0]
            is_new = was_forced and all(step.id != each.id for each in step.top_logprobs)
            return step.top_logprobs + [step] * is_new
        by_text = found.top_logprobs[0] if found and found.top_logprobs else None
        return [Token(token=text, logprob=logprob) for text, logprob in (by_text or {}).items()]


_Steps = list[list[tuple[_LogProb, int, str | None]] | None]


class _MetaInfo(BaseModel):
    output_top_logprobs: _Steps = []
    output_token_ids_logprobs: _Steps = []


class Generated(BaseModel):
    """The reply of SGLang's `/generate`."""

    meta_info: _MetaInfo

    def tokens(self) -> list[Token]:
        """Lists the top tokens, and those that were asked for by id."""
        steps = self.meta_info.output_top_logprobs[:1], self.meta_info.output_token_ids_logprobs[:1]
        found = {
            token: (p, text) for each in steps for step in each for p, token, text in step or ()
        }
        return [Token(logprob=p, id=i, token=text or "") for i, (p, text) in found.items()]
