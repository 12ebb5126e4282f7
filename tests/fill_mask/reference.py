"""Slow and plain: one forward pass for each token."""

import torch


def ids_of(tokenizer, text):
    return tokenizer(text, add_special_tokens=False).input_ids


@torch.no_grad()
def log_probs_at(pipe, ids, place):
    return pipe.model(torch.tensor([ids], device=pipe.device)).logits[0, place].log_softmax(0).cpu()


def tokens_in_place(tokenizer, before, word):
    own, together = ids_of(tokenizer, before.rstrip(" ")), ids_of(tokenizer, before + word)
    assert together[: len(own)] == own, "the target merges with the text"
    return together[len(own) :]


def chained(pipe, left, tokens, right):
    total = 0.0
    for known, token in enumerate(tokens):
        middle = tokens[:known] + [pipe.tokenizer.mask_token_id] * (len(tokens) - known)
        total += log_probs_at(pipe, left + middle + right, len(left) + known)[token].item()
    return total


def around_masks(tokenizer, text):
    """The ids before, between and after the masks, without the space token that some tokenizers put before one."""
    parts = [[]]
    for token in tokenizer(text).input_ids:
        if token != tokenizer.mask_token_id:
            parts[-1].append(token)
            continue
        if parts[-1] and tokenizer.convert_ids_to_tokens(parts[-1][-1]) in "Ġ▁":
            parts[-1].pop()
        parts.append([])
    return parts


def whole_score(pipe, text, word):
    """The log-probability and the tokens of `word` at the text's one mask."""
    tokens = tokens_in_place(pipe.tokenizer, text.split(pipe.tokenizer.mask_token)[0], word)
    left, right = around_masks(pipe.tokenizer, text)
    return chained(pipe, left, tokens, right), tokens


def pseudo_log_likelihood(pipe, text, method):
    encoding, total = pipe.tokenizer(text), 0.0
    ids, words = encoding.input_ids, encoding.word_ids()
    for place, word in enumerate(words):
        if word is not None:
            hides = [
                at == place or (method == "word-l2r" and at > place and words[at] == word) for at in range(len(ids))
            ]
            masked = [pipe.tokenizer.mask_token_id if hide else token for token, hide in zip(ids, hides, strict=True)]
            total += log_probs_at(pipe, masked, place)[ids[place]].item()
    return total
