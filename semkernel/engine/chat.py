"""Applying a chat template, up to where the model's answer begins."""

import contextlib
import datetime
import re
from typing import Any

from jinja2 import TemplateError

from semkernel.errors import InputError

_ANSWER = "\ue002"  # a private-use character, which no template writes itself
_OPEN_THOUGHT = re.compile(r"<([\w:]*(?:think|thought|reason)\w*)>\s*$")


Turns = list[dict[str, str]]


def apply(tokenizer: Any, system: str | None, content: str, lead: str, answer_start: str) -> str:
    """Renders a prompt through the start of the answer, with the `lead` unless that holds it."""
    asked = _generation_prompt(tokenizer, _turns(tokenizer, system, content))
    is_written_already = any(tag in answer_start for tag in re.findall("<[^<>]+>", lead))
    return asked + ("" if is_written_already else lead) + answer_start


def after_system(system: str | None, content: str) -> str:
    """Puts any system message before the content, for where there is no system turn."""
    return f"{system}\n\n{content}" if system else content


def is_used(chat: bool | None, tokenizer: Any) -> bool:
    """Settles the option `chat`, which by default is whether there is a template."""
    if chat and not tokenizer.chat_template:
        raise InputError("chat=True, but the tokenizer has no chat template")
    return bool(tokenizer.chat_template if chat is None else chat)


def lead_to_answer(tokenizer: Any, system: str | None) -> str:
    """Finds what a reasoning model writes between the generation prompt and its answer.

    For gpt-oss that opens the final channel, and for DeepSeek-R1 it closes `<think>`.
    """
    prompt = _generation_prompt(tokenizer, turns := _turns(tokenizer, system, "Why?"))
    with contextlib.suppress(TemplateError):  # some render questions only
        answered = _render(tokenizer, [*turns, {"role": "assistant", "content": _ANSWER}], False)
        before, has_answer, _ = answered.partition(_ANSWER)
        if has_answer and before.startswith(prompt) and before[len(prompt) :].strip():
            return before[len(prompt) :]
    thought = _OPEN_THOUGHT.search(prompt)
    return f"\n</{thought[1]}>\n\n" if thought else ""


def _turns(tokenizer: Any, system: str | None, content: str) -> Turns:
    """Builds the chat. If a template drops a system message, as Gemma 2's, the user says it."""
    if system:
        turns = [{"role": "system", "content": system}, {"role": "user", "content": content}]
        with contextlib.suppress(TemplateError):
            if system.strip() in _render(tokenizer, turns, True):
                return turns
    return [{"role": "user", "content": after_system(system, content)}]


def _generation_prompt(tokenizer: Any, turns: Turns) -> str:
    try:
        return _render(tokenizer, turns, True)
    except TemplateError as error:
        raise InputError(f"the tokenizer's chat template fails: {error}") from error


def _render(tokenizer: Any, turns: Turns, add_generation_prompt: bool) -> str:
    rendered: str = tokenizer.apply_chat_template(
        turns,
        tokenize=False,
        add_generation_prompt=add_generation_prompt,
        enable_thinking=False,
        chat_template=_without_clock(tokenizer.get_chat_template()),
    )
    return rendered


def _without_clock(chat_template: str) -> str:
    """Fixes the date that some templates print, or probabilities would change by the day."""
    day = datetime.date(2026, 1, 1)
    clock = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    return re.sub(clock, lambda call: repr(day.strftime(call[2])), chat_template)
