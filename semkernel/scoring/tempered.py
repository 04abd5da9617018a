"""`auto`'s vote: each top token gives the square root of its probability, by `vote_table`.

In a plain sum one likely token would outweigh all the others, and the vote would change nothing.
"""

import copy
import math

import torch
from torch import Tensor

from semkernel._utils.iteration import chunks
from semkernel.backends.pytorch import top_tokens
from semkernel.head import SemanticSoftmax
from semkernel.scoring.evidence import Evidence, finite_or_nan
from semkernel.scoring.recipe import Recipe
from semkernel.scoring.scorer import LabelScores, Reading, Scorer, Voters
from semkernel.scoring.spellings import Spellings
from semkernel.scoring.vote_table import Response, Responses, as_matrix, vote_table

# Each label starts with some votes, which stand for the tokens below the top k. With a k under the
# usual one, as behind many servers, fewer tokens are seen and it starts with more.
_UNSEEN_VOTES, _USUAL_K = 0.0015, 200
_RESPONSES_AT_ONCE = 64
_BESIDE_OWN = 0.1  # what neighbours count for on a user's prompt, whose bias is not known


class TemperedVote:
    """Counts each label's votes, through the kernel."""

    def __init__(self, table: Tensor, recipe: Recipe, max_k: int, backend: str) -> None:
        self.temperature, self._vocab, self.device = recipe.temperature, len(table), table.device
        self.k = min(recipe.k or self._vocab, self._vocab, max_k)
        self.floor = _UNSEEN_VOTES * max(1, _USUAL_K / self.k) ** 2
        self.kernel = SemanticSoftmax.from_weights(
            table, k=self.k, temperature=self.temperature, backend=backend
        )
        self._untempered = copy.copy(self.kernel)
        self._untempered.k, self._untempered.temperature = 1, 1.0

    def logsumexp_of(self, logits: Tensor) -> Tensor:
        """Gives `[B]` from one more read by the kernel, where torch's makes two copies of a row."""
        return finite_or_nan(self._untempered.vote(logits).logsumexp)

    def count(self, logits: Tensor, logsumexp: Tensor) -> tuple[Tensor, Tensor]:
        """Gives the labels' shares of the votes `[B, L]`, and the log of their total `[B]`."""
        shares, log_total, tempered_logsumexp = self.kernel.vote(logits)
        total = log_total + tempered_logsumexp - logsumexp / self.temperature
        return shares, total

    def of_logits(self, logits: Tensor, logsumexp: Tensor | None = None) -> Tensor:
        """Gives the votes `[B, L]`. Without their `logsumexp`, they are log-probabilities."""
        logits = logits.to(self.device)
        shift = logits.new_zeros(len(logits)) if logsumexp is None else logsumexp
        shares, total = self.count(logits, shift)
        return shares * total.exp()[:, None]

    def of_responses(self, responses: list[Response]) -> Tensor:
        """Gives the votes `[responses, L]`, on the CPU."""
        found = []
        for some in chunks(responses, _RESPONSES_AT_ONCE):
            tokens = sorted({token for response in some for token in response})
            log_probs = torch.full(
                (len(some), self._vocab), -math.inf, dtype=torch.float32, device="cpu"
            )
            log_probs[:, tokens] = as_matrix(some, tokens).log()
            found.append(self.of_logits(log_probs).nan_to_num(0).cpu())
        return torch.cat(found)

    def voters(self, log_probs: Tensor) -> Voters:
        """Lists the top tokens of one row `[1, V]`, with their weights and votes."""
        tokens = top_tokens(log_probs, self.k)[0]
        weights = self.kernel.weights_of(tokens.to(self.device)).cpu()
        votes = (log_probs[0, tokens].cpu().double() / self.temperature).exp()[:, None] * weights
        return Voters(tokens.cpu(), weights, votes, votes.new_zeros(votes.shape[1]))


class TemperedScorer(Scorer):
    """Applies `auto` to a user's prompt.

    A label keeps its probability, and the vote shares out what the model put elsewhere. So the vote
    has little say where the model answers with a label.
    """

    def __init__(
        self,
        spellings: Spellings,
        embeddings: Tensor,
        recipe: Recipe,
        responses: Responses,
        max_k: int,
        backend: str,
    ) -> None:
        super().__init__(spellings, embeddings, recipe, backend=backend)
        table = vote_table(embeddings, spellings, responses, recipe.tau or 0, None)
        table[self.own.all] = 0  # they count at any rank, and `positive` never votes for `negative`
        self.vote = TemperedVote(table, recipe, max_k, backend)

    def read(self, logits: Tensor, is_normalised: bool = False) -> Reading:
        logits = logits.to(self.own.device)
        own = self.own.totals(logits)
        logsumexp = own.new_zeros(len(own)) if is_normalised else self.vote.logsumexp_of(logits)
        return Reading(own, *self.vote.count(logits, logsumexp), logsumexp)

    def score_reading(
        self, reading: Reading, log_paths: Tensor, is_normalised: bool = False
    ) -> LabelScores:
        said = super().score_reading(reading, log_paths, is_normalised)
        gained = self._gained(said.scores.exp(), reading).log()
        return said._replace(scores=said.scores.logaddexp(gained))

    def voters(self, evidence: Evidence) -> Voters:
        own, neighbours = super().voters(evidence), self.vote.voters(evidence.logits)
        said, total = own.amounts.sum(0) + own.of_paths, self.score(evidence).scores[0].exp().cpu()
        votes = neighbours.amounts.sum(0) + said ** (1 / self.vote.temperature) / _BESIDE_OWN
        by_neighbours = neighbours.amounts * ((total - said).clamp(min=0) / votes).nan_to_num(0)
        by_own = ((total - by_neighbours.sum(0)) / said).nan_to_num(0, 0)
        return Voters(
            torch.cat([own.tokens, neighbours.tokens]),
            torch.cat([own.weights, neighbours.weights]),
            torch.cat([own.amounts * by_own, by_neighbours]),
            own.of_paths * by_own,
        )

    def backend_in_use(self) -> str:
        return self.vote.kernel.backend_in_use()

    def _gained(self, said: Tensor, reading: Reading) -> Tensor:
        """Shares out the probability that the labels' own spellings, `said`, leave over."""
        votes = reading.shares * reading.log_total.exp()[:, None] + self.vote.floor
        votes = _BESIDE_OWN * votes + said ** (1 / self.vote.temperature)
        shares = (self.vote.temperature * votes.log()).softmax(-1)
        return (1 - said.sum(-1, keepdim=True)).clamp(min=0) * shares
