"""Semantic Softmax inside `model.generate`."""

import functools
import math
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from transformers import LogitsProcessor

from semkernel.errors import SemkernelWarning
from semkernel.generation.replay import LabelStart, Replay
from semkernel.generation.steering import Steering
from semkernel.generation.tracker import Phrase, RowTracker, Stage, State
from semkernel.models import runs
from semkernel.models.output_head import output_embeddings
from semkernel.scoring.evidence import Evidence, checked_prune
from semkernel.scoring.labels import Labels, warn_of_low_mass
from semkernel.scoring.neighbours import Form
from semkernel.scoring.paths import DEFAULT_PRUNE
from semkernel.scoring.recipe import Method, Recipe
from semkernel.scoring.scorer import Scorer
from semkernel.scoring.spellings import Spellings
from semkernel.scoring.trie import Node


class SemanticLogitsProcessor(LogitsProcessor):
    """Makes `generate` emit one whole label and stop. Build it with `from_model`.

    It may be reused from call to call, but serves one call at a time.

    Args:
        model, scorer, eos_token_ids, phrase, prune: what `from_model` puts together.

    Attributes:
        labels: the L names, in the order of `label_probs`' columns.
        max_new_tokens: enough steps for any label and the end of the sequence.

    Example:
        >>> import semkernel as sk, transformers as hf
        >>> model = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        >>> tokenizer = hf.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        >>> processor = sk.SemanticLogitsProcessor.from_model(model, tokenizer, ["yes", "no"])
        >>> inputs = tokenizer("Ice: yes. Snow: yes. Frost:", return_tensors="pt")
        >>> steps = processor.max_new_tokens
        >>> out = model.generate(**inputs, logits_processor=[processor], max_new_tokens=steps)
        >>> tokenizer.decode(out[0], skip_special_tokens=True)
        'Ice: yes. Snow: yes. Frost: yes'
    """

    def __init__(
        self,
        model: Any,
        scorer: Scorer,
        eos_token_ids: Sequence[int],
        phrase: Phrase | None,
        prune: float,
    ) -> None:
        self.labels: list[str] = list(scorer.spellings.names)
        self.max_new_tokens: int = scorer.spellings.longest + 1
        self._model, self._scorer, self._prune = model, scorer, prune
        self._steering = Steering(scorer, eos_token_ids[0])
        self._tracker = RowTracker(scorer.spellings.root, phrase, eos_token_ids)

    @classmethod
    def from_model(
        cls,
        model: Any,
        tokenizer: Any,
        labels: Labels,
        *,
        method: Method = "auto",
        k: int | None = 50,
        tau: float | None = None,
        after: str | None = None,
        form: Form = "prepared",
        backend: str = "auto",
        eos_token_id: int | Sequence[int] | None = None,
        prune: float = DEFAULT_PRUNE,
    ) -> Self:
        """Read the model's head and spell the labels.

        Args:
            model: a causal or encoder-decoder transformers model.
            tokenizer: its fast tokenizer.
            labels: names, or a mapping from each name to the words that stand for it.
            method: `"constrained"`, `"semantic"` (the published equations) or `"auto"`.
            k: how many tokens may vote; `None` for the whole vocabulary.
            tau: the cosine that a voter must exceed; by default the method's own.
            after: let the model write freely until it has generated this text.
            form: `"prepared"` computes the weights once; `"fused"` reads the head at each call.
            backend: as for `semantic_softmax`.
            eos_token_id: needed only if `generate` is given another than the model's.
            prune: a spelling of several tokens is not followed once it holds no more than this
                share of the labels' probability. 0 follows them all.

        Returns:
            The processor, for `generate`'s `logits_processor`.

        Raises:
            TypeError: the labels are not strings, or the tokenizer is not a fast one.
            ValueError: an option is out of range, the head cannot be read, a word has no tokens, or
                two labels tokenise alike.

        Example:
            >>> import semkernel as sk, transformers as hf
            >>> model = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
            >>> tokenizer = hf.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
            >>> labels = {"good": ["good", "great"], "bad": "bad"}
            >>> sk.SemanticLogitsProcessor.from_model(model, tokenizer, labels).labels
            ['good', 'bad']
        """
        recipe, prune = Recipe.resolve(method, k, tau), checked_prune(prune)
        phrase = None if after is None else Phrase(after, tokenizer)
        embeddings = output_embeddings(model)
        spellings = Spellings(tokenizer, labels, len(embeddings))
        scorer = Scorer(spellings, embeddings, recipe, form, backend)
        return cls(model, scorer, _eos_token_ids(eos_token_id, model, tokenizer), phrase, prune)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """One step. `generate` calls this.

        Args:
            input_ids: `[rows, length]`, the tokens so far.
            scores: `[rows, V]`, for the next token. It is not changed.

        Returns:
            `[rows, V]`: log-probabilities of the tokens that lead on to a label, and `-inf` for the
            rest. A row that has not yet written `after` keeps its scores.

        Raises:
            ValueError: `scores` is not as wide as the model's head.

        Example:
            >>> import semkernel as sk, transformers as hf
            >>> model = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
            >>> tokenizer = hf.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
            >>> processor = sk.SemanticLogitsProcessor.from_model(model, tokenizer, ["yes", "no"])
            >>> inputs = tokenizer("Ice: yes. Snow: yes. Frost:", return_tensors="pt")
            >>> steered = processor(inputs.input_ids, model(**inputs).logits[:, -1])
            >>> tokenizer.decode(steered.argmax(-1))
            ' yes'
        """
        self._scorer.check_width(scores)
        rows_in: dict[State, list[int]] = defaultdict(list)
        for row, state in enumerate(self._tracker.states(input_ids)):
            rows_in[state].append(row)
        if list(rows_in) == [Stage.REASONING]:
            return scores

        steered = torch.full_like(scores, -math.inf)  # `scores` itself is also the raw logits
        for state, members in rows_in.items():
            rows = slice(None) if len(rows_in) == 1 else members
            node = state if isinstance(state, Node) else None
            if state is Stage.REASONING:
                steered[rows] = scores[rows]
            elif (token := self._steering.only_choice(node)) is not None:
                steered[rows, token] = 0.0
            else:
                assert node is not None
                tokens, log_probs = self._steering.weigh(node, scores[rows])
                at = torch.tensor(members, device=scores.device)[:, None]
                steered[at, tokens] = log_probs.to(scores.dtype)
        return steered

    def label_probs(self, output: Any, inputs: Mapping[str, Any] | Tensor | None = None) -> Tensor:
        """Probabilities from the raw logits, whatever the sampling settings.

        Args:
            output: what `generate` returned, with `output_logits` and `return_dict_in_generate` on.
            inputs: what it was given. Needed where a spelling has several tokens.

        Returns:
            Float32 `[sequences, L]`. A sequence that never reached its label gets NaN.

        Raises:
            ValueError: `output` holds no logits, or `inputs` is needed and is missing or not text.

        Example:
            >>> import semkernel as sk, transformers as hf
            >>> model = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
            >>> tokenizer = hf.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
            >>> processor = sk.SemanticLogitsProcessor.from_model(model, tokenizer, ["yes", "no"])
            >>> inputs = tokenizer("Ice: yes. Snow: yes. Frost:", return_tensors="pt")
            >>> keep = dict(max_new_tokens=1, output_logits=True, return_dict_in_generate=True)
            >>> out = model.generate(**inputs, logits_processor=[processor], **keep)
            >>> processor.label_probs(out, inputs) > 0.5
            tensor([[ True, False]])
        """
        scored = self._scorer.score(self._evidence(output, inputs))
        warn_of_low_mass(scored.label_mass.tolist())
        return scored.scores.softmax(-1)

    def label_mass(self, output: Any, inputs: Mapping[str, Any] | Tensor | None = None) -> Tensor:
        """The probability that the model put on the labels' own spellings.

        Args:
            output: what `generate` returned, with `output_logits` and `return_dict_in_generate` on.
            inputs: what it was given. Needed where a spelling has several tokens.

        Returns:
            Float32 `[sequences]`. It is low if the prompt does not lead to the labels.

        Raises:
            ValueError: `output` holds no logits, or `inputs` is needed and is missing or not text.

        Example:
            >>> import semkernel as sk, transformers as hf
            >>> model = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
            >>> tokenizer = hf.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
            >>> processor = sk.SemanticLogitsProcessor.from_model(model, tokenizer, ["yes", "no"])
            >>> inputs = tokenizer("Ice: yes. Snow: yes. Frost:", return_tensors="pt")
            >>> keep = dict(max_new_tokens=1, output_logits=True, return_dict_in_generate=True)
            >>> out = model.generate(**inputs, logits_processor=[processor], **keep)
            >>> processor.label_mass(out, inputs) > 0.5
            tensor([True])
        """
        return self._scorer.score(self._evidence(output, inputs)).label_mass

    def backend_in_use(self) -> str:
        """The backend that counts the votes, found by running one row.

        Returns:
            `"triton"`, `"cuda"`, `"cpu"` or `"torch"`.

        Example:
            >>> import semkernel as sk, transformers as hf
            >>> model = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
            >>> tokenizer = hf.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
            >>> processor = sk.SemanticLogitsProcessor.from_model(model, tokenizer, ["yes", "no"])
            >>> processor.backend_in_use()
            'cpu'
        """
        return self._scorer.backend_in_use()

    def reset(self) -> None:
        """Call this before a prompt that equals the last output, and so looks like its sequel.

        Example:
            >>> import semkernel as sk, transformers as hf
            >>> model = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
            >>> tokenizer = hf.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
            >>> processor = sk.SemanticLogitsProcessor.from_model(model, tokenizer, ["yes", "no"])
            >>> inputs = tokenizer("Ice: yes. Snow: yes. Frost:", return_tensors="pt")
            >>> once = model.generate(**inputs, logits_processor=[processor], max_new_tokens=1)
            >>> processor.reset()
            >>> twice = model.generate(once, logits_processor=[processor], max_new_tokens=1)
            >>> tokenizer.decode(twice[0, -1]).strip().lower() in processor.labels
            True
        """
        self._tracker.reset()

    @torch.no_grad()
    def _evidence(self, output: Any, inputs: Mapping[str, Any] | Tensor | None) -> Evidence:
        replay, spellings = Replay(output, inputs), self._scorer.spellings
        steps = [self._tracker.label_start(generated) for generated in replay.generated]
        found = [replay.logits_at(row, step) for row, step in enumerate(steps)]
        if n_missing := sum(logits is None for logits in found):
            warnings.warn(
                f"{n_missing} of {len(found)} sequences ended before the text given as `after`, "
                "and get NaN; raise max_new_tokens, or ask for that text in the prompt",
                SemkernelWarning,
                stacklevel=4,
            )
        missing = torch.full_like(output.logits[0][0], math.nan)
        logits = torch.stack([missing if row is None else row for row in found])
        self._scorer.check_width(logits)

        starts = [LabelStart(row, step or 0) for row, step in enumerate(steps)]
        # The model runs again only if some spelling of several tokens is likely enough to matter.
        run = functools.cache(lambda: replay.start_run(self._model, starts, spellings.longest))
        with runs.without_dropout(self._model):
            return Evidence.gather(
                spellings, logits, lambda asked: run().extend(asked), self._prune
            )


def _eos_token_ids(given: int | Sequence[int] | None, model: Any, tokenizer: Any) -> list[int]:
    configured = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    for ids in (given, configured, tokenizer.eos_token_id):
        if ids is not None:
            return [ids] if isinstance(ids, int) else list(ids)
    raise ValueError(
        "the model has no end-of-sequence token; pass eos_token_id here and to generate"
    )
