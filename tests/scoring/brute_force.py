import torch

from semkernel import reference
from semkernel.scoring.spellings import Spellings


def spellings_below(node):
    if node.label is not None:
        yield node.tokens, node.label
    for child in node.children.values():
        yield from spellings_below(child)


@torch.no_grad()
def brute_force(model, tokenizer, labels, prompt, tau=None):
    """The method as written, with one whole forward pass for each spelling."""
    embeddings = model.get_output_embeddings().weight.double()
    spellings = Spellings(tokenizer, labels, len(embeddings))

    def log_probs_along(tokens):
        if model.config.is_encoder_decoder:
            ids = torch.tensor([[0, *tokens]])
            logits = model(input_ids=torch.tensor([prompt]), decoder_input_ids=ids).logits
        else:
            ids = torch.tensor([[*prompt, *tokens]])
            logits = model(input_ids=ids, logits_to_keep=len(tokens) + 1).logits
        return logits[0].double().log_softmax(-1)

    paths = dict(pair for node in spellings.paths.values() for pair in spellings_below(node))
    probability = {t: log_probs_along(t)[range(len(t)), t].sum().exp() for t in paths}
    scores = torch.zeros(len(spellings.names), dtype=torch.float64)
    for tokens, label in paths.items():
        scores[label] += probability[tokens]
        shorter = [t for t in paths if t != tokens and tokens[: len(t)] == t]
        if shorter:
            scores[paths[max(shorter, key=len)]] -= probability[tokens]

    p = log_probs_along([])[0].exp()
    top = p.topk(50).indices
    own = torch.stack([p[ids].sum() for ids in spellings.own_tokens])
    votes = torch.zeros_like(own)
    for label, ids in enumerate(spellings.own_tokens):
        if ids and tau is not None:
            weights = reference.semantic_weights(
                embeddings[[*ids, *top]], [range(len(ids))], tau=tau
            )
            votes[label] = p[top] @ weights[len(ids) :, 0] / (1 - tau)
    scores += votes if votes.any() else own
    return (scores / scores.sum()).float()
