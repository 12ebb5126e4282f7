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

_MOST_KEYS = 2**15  # the most context tokens in a decoder's pass, where each row has a copy of its context


def start_token(model: Any) -> int:
    configs = model.config, getattr(model, "generation_config", None)
    for name in ("decoder_start_token_id", "bos_token_id"):
        for config in configs:
            if (token := getattr(config, name, None)) is not None:
                return token
    raise ValueError(f"`score` needs a `decoder_start_token_id` in the config of {type(model).__name__}.")


def decoder_ids(pair: Pair, start: int) -> np.ndarray:
    return np.append(start, pair.continuation[:-1])


def _padded(rows: list[np.ndarray]) -> np.ndarray:
    """Pads each row at the right with its last token. In a decoder, no real token sees that padding."""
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
    contexts = [group[0].context for group in groups]
    ids = _padded(contexts)
    lengths = np.array(list(map(len, contexts)))
    mask = scorer.upload((np.arange(ids.shape[1]) < lengths[:, None]).astype(np.int64))
    encoded = scorer.call.model.get_encoder()(input_ids=scorer.upload(ids), attention_mask=mask, return_dict=True)
    encoded = type(encoded)(last_hidden_state=encoded.last_hidden_state)

    pairs = [pair for group in groups for pair in group]
    context_of = {pair: row for row, group in enumerate(groups) for pair in group}
    most_tokens = costs.most_tokens if scorer.splits_head else min(costs.most_tokens, scorer.most_logit_rows)
    for bucket in length_buckets([len(pair.continuation) for pair in pairs], Costs(costs.per_pass, most_tokens)):
        for batch in windows((pairs[index] for index in bucket), max(_MOST_KEYS // ids.shape[1], 1)):
            context_rows = index_of([context_of[pair] for pair in batch], scorer.device)
            _decode(scorer, batch, take({"encoder_outputs": encoded, "attention_mask": mask}, context_rows))


def _decode(scorer: Scorer, pairs: list[Pair], encoder_inputs: dict[str, Any]) -> None:
    start = start_token(scorer.call.model)
    ids = _padded([decoder_ids(pair, start) for pair in pairs])
    targets = [scorer.targets(pair, row, 0, len(pair.continuation), ids.shape[1]) for row, pair in enumerate(pairs)]
    scorer.run({**encoder_inputs, "decoder_input_ids": scorer.upload(ids), "use_cache": False}, targets)
