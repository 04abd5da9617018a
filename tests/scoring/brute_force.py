"""The method as docs/generate.md and docs/quality.md state it, with no code of the package.

Each spelling costs one whole forward pass, on one prompt, without padding or a cache.
"""

import functools
import json
import re
from collections import defaultdict

import torch


def as_an_answer(tokenizer):
    """Spells a word after a colon, with and without a space, on a new line, and alone."""

    def spell(word, _label):
        for context, space in ("Answer:", " "), ("Answer:", ""), ("Answer:\n", ""), ("", ""):
            before, both = (
                tokenizer.encode(text, add_special_tokens=False)
                for text in (context, context + space + word)
            )
            if both[: len(before)] == before and tokenizer.unk_token_id not in both[len(before) :]:
                yield tuple(both[len(before) :])

    return spell


class BruteForce:
    def __init__(self, model, tokenizer, labels, method="constrained", tau=None, spell=None):
        self.model, self.method = model, method
        self.tau = tau or {"auto": 0.2, "semantic": 0.8}.get(method)
        self.embeddings = model.get_output_embeddings().weight.detach().cpu().double()
        words = list(labels.values()) if isinstance(labels, dict) else [[name] for name in labels]
        spelled = _spellings(words, spell or as_an_answer(tokenizer))

        self.own = [[] for _ in words]
        for first in {tokens[0] for tokens in spelled}:
            below = {tokens: meaning for tokens, meaning in spelled.items() if tokens[0] == first}
            leads_to = {label for label, _ in below.values()}
            piece = tokenizer.decode([first]).strip()
            carries = (first,) in below or any(_carries(piece, word) for _, word in below.values())
            if carries and len(leads_to) == 1:
                self.own[leads_to.pop()].append(first)
        self.all_own = [token for ids in self.own for token in ids]
        self.tokenizer, self.words = tokenizer, words
        self.paths = {t: label for t, (label, _) in spelled.items() if t[0] not in self.all_own}

    def probs(self, prompt, generated=(), with_paths=True):
        return self.probs_and_mass(prompt, generated, with_paths)[0]

    def probs_and_mass(self, prompt, generated=(), with_paths=True):
        p = self._log_probs(prompt, generated, ())[0].exp()
        own = torch.stack([p[ids].sum() for ids in self.own])
        paths = self._along_paths(prompt, generated, self.paths) if with_paths else 0
        first = own
        if self.method == "auto":
            said, top = own + paths, p.topk(min(200, len(p)))
            votes = top.values.sqrt() @ self.table[top.indices] + 0.0015
            votes = said.sqrt() + votes / 10
            first = own + (1 - said.sum()) * votes**2 / (votes**2).sum()
        elif self.method == "semantic" and (votes := self._votes(p)).any():
            first = votes
        return ((first + paths) / (first + paths).sum()).float(), (own + paths).sum().float()

    def begun(self, prompt, shown, recased):
        """For the labels at `shown`, whose spellings end once they tell which it is."""
        every = _spellings(self.words, as_an_answer(self.tokenizer), recased)
        spelled = {tokens: label for tokens, (label, _) in every.items() if label in shown}

        def is_telling(start):
            leads_to = {label for t, label in spelled.items() if t[: len(start)] == start}
            return len(leads_to) == 1 and sum(map(str.isalpha, self.tokenizer.decode(start))) >= 4

        def shortened(tokens):
            return next(filter(is_telling, (tokens[:n] for n in range(1, len(tokens)))), tokens)

        paths = {shortened(tokens): label for tokens, label in spelled.items()}
        return self._along_paths(prompt, (), paths)[shown]

    @torch.no_grad()
    def _log_probs(self, prompt, generated, tokens):
        """Before each of `tokens`, and after the last."""
        model = self.model
        if model.config.is_encoder_decoder:
            config = model.generation_config
            start = config.decoder_start_token_id
            decoded = [config.bos_token_id if start is None else start, *generated, *tokens]
            inputs, options = {"input_ids": prompt, "decoder_input_ids": decoded}, {}
        else:
            inputs = {"input_ids": [*prompt, *generated, *tokens]}
            options = {"logits_to_keep": len(tokens) + 1}
        inputs = {name: torch.tensor([ids], device=model.device) for name, ids in inputs.items()}
        logits = model(**inputs, **options, use_cache=False).logits
        return logits[0, -1 - len(tokens) :].cpu().double().log_softmax(-1)

    def _along_paths(self, prompt, generated, paths):
        scores = torch.zeros(len(self.own), dtype=torch.float64)
        for tokens, label in paths.items():
            p = self._log_probs(prompt, generated, tokens)[range(len(tokens)), tokens].sum().exp()
            scores[label] += p
            if shorter := [t for t in paths if t != tokens and tokens[: len(t)] == t]:
                scores[paths[max(shorter, key=len)]] -= p
        return scores

    def _votes(self, p):
        top, units = p.topk(50).indices, torch.nn.functional.normalize(self.embeddings)
        cosines = torch.zeros(len(top), len(self.own), dtype=torch.float64)
        for label, ids in enumerate(self.own):
            if ids:
                cosines[:, label] = (units[top] @ units[ids].T).amax(-1)
        return p[top] @ (cosines - self.tau).relu() / (1 - self.tau)

    @functools.cached_property
    def table(self):
        """For a user's prompt."""

        def response(texts):
            start = "" if self.model.config.is_encoder_decoder else "\nThe keyword is"
            asked = "What is the keyword of this text? Answer with one word.\n\nText: "
            return self.response(self.tokenizer(asked + text + start).input_ids for text in texts)

        codes = r"[+-]?\d+|yes|no|true|false|[a-z]"
        are_codes = all(re.fullmatch(codes, word.lower()) for own in self.words for word in own)
        said = torch.stack(list(map(response, self.words)), 1) * (not are_codes)
        return self.table_of(said, response(["..."])).index_fill(
            0, torch.tensor(self.all_own).long(), 0
        )

    def response(self, prompts):
        """The mean of the top 200 probabilities after each prompt."""
        found = [top_200(self._log_probs(prompt, (), ())[0].exp()) for prompt in prompts]
        return top_200(torch.stack(found).mean(0))

    def table_of(self, said, blank):
        """From the responses `[V, L]` about labels that are written as prose."""
        tokenizer, words = self.tokenizer, self.words

        def is_wordlike(token):
            return re.search(r"[^\W_]", tokenizer.decode([token]))

        def tokens_of(word):
            if word in tokenizer.get_added_vocab():
                return set(tokenizer.encode(word, add_special_tokens=False))
            tokens = next(as_an_answer(tokenizer)(word, None), ())
            return {token for token in tokens if is_wordlike(token)}

        units = torch.nn.functional.normalize(self.embeddings - self.embeddings.mean(0))
        table = torch.zeros(len(units), len(words), dtype=torch.float64)
        by_label = [set().union(*map(tokens_of, own)) for own in words]
        for label, own in enumerate(words):
            for tokens in filter(None, (list(tokens_of(word)) for word in own)):
                mix = torch.tensor([sum(t in each for each in by_label) for t in tokens]) ** -1.0
                cosines = units @ units[tokens].T
                weights = (cosines * (cosines > self.tau)) ** 5 @ (mix / mix.sum()).double()
                table[:, label] = table[:, label].maximum(weights)
        shares = said / (said.sum(1, keepdim=True) + 100 * blank[:, None] + 2e-5)
        for token in shares.any(1).nonzero()[:, 0].tolist():
            text = tokenizer.decode([token]) if token < len(tokenizer) else ""
            is_added = token in tokenizer.get_added_vocab().values()
            if re.search(r"[^\W_]|\ufffd", text) and not is_added:
                table[token] += 0.3 * shares[token] ** 0.25
        return table


def top_200(p):
    top = p.topk(min(200, len(p)))
    return torch.zeros_like(p).scatter(0, top.indices, top.values)


def brute_force_field(model, tokenizer, prompt, fields, written, key, before=None, **options):
    """The probabilities and mass of one field, after the fields that the object has before it.

    `before` gives the tokens up to the label, where the model chose some of them.
    """
    keys, values = list(fields), list(fields[key])
    earlier = {name: written[name] for name in keys[: keys.index(key)]}

    def text_with(value):
        """The object through the value's comma or brace, and where the value's word ends."""
        text = json.dumps(earlier | {key: value}, ensure_ascii=False)[:-1]
        return text + ("}" if key == keys[-1] else ","), len(text) - isinstance(value, str)

    def tokens_of(text):
        return tokenizer.encode(text, add_special_tokens=False)

    all_quoted = all(isinstance(value, str) for value in values)
    lead = text_with("")[0][: -2 if all_quoted else -3]
    scaffold = tokens_of(lead)
    while any(tokens_of(text_with(value)[0])[: len(scaffold)] != scaffold for value in values):
        scaffold.pop()

    def spell(word, label):
        text, end = text_with(word)
        if not isinstance(values[label], str):
            text, end = text[: end - len(word) - 1] + word + text[-1], end - 1
        encoding = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        pairs = zip(encoding.input_ids, encoding.offset_mapping, strict=True)
        tokens = [token for token, (start, _) in pairs if start < end]
        if tokens[: len(scaffold)] == scaffold:
            yield tuple(tokens[len(scaffold) :])

    names = [value if isinstance(value, str) else json.dumps(value) for value in values]
    further = fields[key].values() if isinstance(fields[key], dict) else [()] * len(names)
    labels = {name: [name, *words] for name, words in zip(names, further, strict=True)}
    oracle = BruteForce(model, tokenizer, labels, spell=spell, **options)
    return oracle.probs_and_mass(prompt, before or scaffold)


def _spellings(words_by_label, spell, in_other_cases=True):
    """Each sequence of tokens, with its label and word."""
    given, recased = {}, defaultdict(dict)
    for label, words in enumerate(words_by_label):
        for word in words:
            given |= dict.fromkeys(spell(word, label), (label, word))
            for other in word.lower(), word[0].upper() + word[1:], word.title(), word.upper():
                for tokens in spell(other, label) if in_other_cases else ():
                    recased[tokens][label] = other
    return {tokens: by.popitem() for tokens, by in recased.items() if len(by) == 1} | given


def _carries(piece, word):
    return " " not in word and sum(map(str.isalpha, piece)) >= 4 and len(piece) >= len(word) / 2
