"""The baseline: options under letters, in the order given, and a softmax over those letters."""

import string
from collections.abc import Iterable

from semkernel import Judge
from semkernel.engine.question import Question
from semkernel.engine.system_one import TypedQuestion
from semkernel.scoring.recipe import Recipe


class Letters(Judge):
    def _questions(self, asked: Iterable[TypedQuestion]) -> dict[TypedQuestion, Question]:
        return {typed: self._question(typed) for typed in asked}  # with no correction

    def _question(self, typed: TypedQuestion) -> Question:
        listed = typed.options[::-1] if typed.type == "noul" else typed.options  # A. yes
        letters = dict(zip(listed, string.ascii_uppercase, strict=False))
        lines = [f"{letter}. {option}" for option, letter in letters.items()]
        request = "Answer with the letter of one option."
        text = "\n".join([f"Question: {typed.instructions}", "Options:", *lines, request])
        spellings = self.engine.spell([letters[option] for option in typed.options])
        prompt = self._prompts["Answer:"].about(text, self.engine.room_before(spellings))
        return Question(typed.labels, [[prompt]], self.engine.scorer(spellings, Recipe(tau=None)))
