"""What the logits processors share."""

import copy
import math
from typing import Any, Self

from torch import Tensor

from semkernel.generation.guide import Guide
from semkernel.generation.recorder import Recorder
from semkernel.generation.watch import Call, WatchingProcessor
from semkernel.models.forward import eagerly
from semkernel.models.local import LocalModel
from semkernel.models.responses import for_any_prompt
from semkernel.scoring.neighbours import Form
from semkernel.scoring.recipe import Recipe
from semkernel.scoring.scorer import Scorer, check_form
from semkernel.scoring.spellings import Spellings
from semkernel.scoring.tempered import TemperedScorer


class RecordingProcessor(WatchingProcessor):
    """A processor that keeps some numbers from each thread's latest call."""

    def __init__(self, labels: Any, recorder: Recorder, vocab: int) -> None:
        self.labels, self._recorder, self._vocab = labels, recorder, vocab

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy serves the same model, unless that has been copied along with it."""
        model, other = self._recorder.model, copy.copy(self)
        vars(other).update(copy.deepcopy(vars(self), {id(model): model, **memo}))
        return other

    def reset(self) -> None:
        """Forget the latest call.

        `generate` never needs this. A decoding loop of your own does, before a prompt that equals
        the last output, and so looks like its sequel.
        """
        self._recorder.reset()

    def _expect(self, call: Call) -> None:
        self._recorder.expect(call)
        if call.arguments.get("cache_implementation") == "paged":
            raise ValueError(
                'with cache_implementation="paged", generate drops its logits processors; '
                "use another cache"
            )

    def _check_width(self, logits: Tensor) -> None:
        if logits.shape[-1] != self._vocab:
            raise ValueError(
                f"got scores for {logits.shape[-1]} tokens, but the model's head has "
                f"{self._vocab}; an assistant model must share the model's tokenizer"
            )


class SteeringProcessor(RecordingProcessor):
    """A processor that makes `generate` write an answer, and stop."""

    def __init__(
        self, labels: Any, guide: Guide, vocab: int, answer_steps: int, n_answers: float
    ) -> None:
        super().__init__(labels, guide.recorder, vocab)
        self.max_new_tokens: int = answer_steps + (guide.phrase.most_steps if guide.phrase else 0)
        self._guide, self._n_answers = guide, math.inf if guide.phrase else n_answers

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Steer one step. `generate` calls this.

        Args:
            input_ids: `[rows, length]`, the tokens so far.
            scores: `[rows, V]`, for the next token. It is not changed.

        Returns:
            `[rows, V]`: log-probabilities of the tokens that continue the answer, and `-inf` for
            the rest. A row that writes freely keeps the scores of the tokens that it may write.

        Raises:
            ValueError: `scores` is not as wide as the model's head, or the prompts are padded in a
                way that changes their answers, such as on the right.
        """
        self._check_width(scores)
        return self._guide.step(input_ids, scores)

    def _expect(self, call: Call) -> None:
        super()._expect(call)
        if any(
            isinstance(each, SteeringProcessor) and each is not self for each in call.processors
        ):
            raise ValueError(
                "two processors would each make generate write their own answer; for several "
                "labels, give one SemanticFieldsProcessor a field for each"
            )
        if call.mode == "beam_sample" and (call.config.num_return_sequences or 1) > self._n_answers:
            raise ValueError(
                f"sampled beams never repeat a sequence, and there are only {self._n_answers} "
                "answers; ask for fewer with num_return_sequences, or sample without beams"
            )


def scorer_for(
    model: Any, embeddings: Any, spellings: Spellings, recipe: Recipe, form: Form, backend: str
) -> Scorer:
    """Builds a processor's scorer. With `auto` this runs the model on the labels' words."""
    if not recipe.is_tempered:
        return Scorer(spellings, embeddings, recipe, form, backend)
    check_form(form, backend)
    source = LocalModel(model, None, is_fixed=False)
    with eagerly(model):
        responses = for_any_prompt(source, spellings)
    return TemperedScorer(spellings, embeddings, recipe, responses, source.max_k, backend)
