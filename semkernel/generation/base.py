"""What the logits processors share."""

from typing import Any

from torch import Tensor
from transformers import LogitsProcessor

from semkernel.generation.calls import Calls
from semkernel.generation.guide import Guide


class RecordingProcessor(LogitsProcessor):
    """A processor that keeps some numbers from each thread's latest call."""

    def __init__(self, labels: Any, calls: Calls) -> None:
        self.labels, self._calls = labels, calls

    def reset(self) -> None:
        """Forget the latest call.

        `generate` never needs this. A decoding loop of your own does, before a prompt that equals
        the last output, and so looks like its sequel.
        """
        self._calls.reset()


class SteeringProcessor(RecordingProcessor):
    """A processor that makes `generate` write an answer, and stop."""

    def __init__(self, labels: Any, guide: Guide, prune: float) -> None:
        super().__init__(labels, guide.calls)
        self.max_new_tokens: int = guide.max_new_tokens
        self._guide, self._prune = guide, prune

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Steer one step. `generate` calls this.

        Args:
            input_ids: `[rows, length]`, the tokens so far.
            scores: `[rows, V]`, for the next token. It is not changed.

        Returns:
            `[rows, V]`: log-probabilities of the tokens that continue the answer, and `-inf` for
            the rest. A row that has not yet written `after` keeps its scores.

        Raises:
            ValueError: `scores` is not as wide as the model's head, or the prompts are padded in a
                way that changes their answers, such as on the right.
        """
        return self._guide.step(input_ids, scores)
