"""Scores pairs with a sequence-to-sequence model, whose encoder reads each context once."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from hf_fastgen.planning.split_costs import Costs, length_buckets
from hf_fastgen.planning.splitting import device_costs
from hf_fastgen.tasks.scoring.pairs import Pair
from hf_fastgen.tasks.scoring.scorer import Scorer
from hf_fastgen.utils.iterables import windows
from hf_fastgen.utils.rows import index_of, members_of, renumbered, take

_MOST_KEYS = 2**15  # of a decoder's pass, in which each row has a copy of its context's hidden states


def start_token(model: Any) -> int:
    configs = model.config, getattr(model, "generation_config", None)
    tokens = (getattr(config, name, None) for name in ("decoder_start_token_id", "bos_token_id") for config in configs)
    if (token := next((token for token in tokens if token is not None), None)) is None:
        raise ValueError(f"`score` needs a `decoder_start_token_id` in the config of {type(model).__name__}.")
    return token


def decoder_ids(pair: Pair, start: int) -> np.ndarray:
    return np.append(start, pair.continuation[:-1])


def _padded(rows: list[np.ndarray]) -> np.ndarray:
    """At the right, with each row's last token."""
    width = max(map(len, rows))
    return np.stack([np.pad(row, (0, width - len(row)), "edge") for row in rows])


def score_seq2seq(scorer: Scorer, pairs: list[Pair]) -> Iterator[int]:
    """Yields the number of pairs that are newly done."""
    by_context = members_of(renumbered([pair.context.tobytes() for pair in pairs]))
    costs = device_costs(scorer.device)
    for bucket in length_buckets([len(pairs[members[0]].context) for members in by_context], costs):
        groups = [[pairs[index] for index in by_context[context]] for context in bucket]
        _score_groups(scorer, groups, costs)
        scorer.read()
        yield sum(map(len, groups))


def _score_groups(scorer: Scorer, groups: list[list[Pair]], costs: Costs) -> None:
    """The pairs of a group have one context."""
    model, contexts = scorer.call.model, [group[0].context for group in groups]
    ids, lengths = _padded(contexts), np.array(list(map(len, contexts)))
    mask = scorer.upload((np.arange(ids.shape[1]) < lengths[:, None]).astype(np.int64))
    encoded = model.get_encoder()(input_ids=scorer.upload(ids), attention_mask=mask, return_dict=True)
    encoded = type(encoded)(last_hidden_state=encoded.last_hidden_state)

    rows = [(context, pair) for context, group in enumerate(groups) for pair in group]
    most_tokens = costs.most_tokens if scorer.splits_head else min(costs.most_tokens, scorer.most_places)
    for bucket in length_buckets([len(pair.continuation) for _, pair in rows], Costs(costs.per_pass, most_tokens)):
        for batch in windows((rows[row] for row in bucket), max(_MOST_KEYS // ids.shape[1], 1)):
            index, pairs = index_of([context for context, _ in batch], scorer.device), [pair for _, pair in batch]
            fed = _padded([decoder_ids(pair, start_token(model)) for pair in pairs])  # no real token sees the padding
            inputs = take({"encoder_outputs": encoded, "attention_mask": mask}, index)
            targets = [scorer.targets(pair, i, 0, len(pair.continuation), fed.shape[1]) for i, pair in enumerate(pairs)]
            scorer.run({**inputs, "decoder_input_ids": scorer.upload(fed), "use_cache": False}, targets)
