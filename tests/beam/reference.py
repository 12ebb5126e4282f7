"""Slow and plain: loops of the kind that people wrote around `BeamSearchScorer`."""

import torch


def group_search(scorer, log_probs_of, prompts, max_length, eos, pad, penalty=0.0, keeps_indices=False):
    """`log_probs_of` takes one sequence. Gives what `finalize` does, and what each `process` did."""
    beams, groups = scorer.num_beams, scorer.num_beam_groups
    size, start, trace = beams // groups, prompts.shape[1], []
    ids, totals = prompts.repeat_interleave(beams, 0), torch.full((len(prompts) * beams,), -1e9)
    totals[::size] = 0
    paths = [()] * len(ids)
    special = dict(pad_token_id=pad, eos_token_id=eos, decoder_prompt_len=start)
    while ids.shape[1] < max_length and not scorer.is_done:
        ids = torch.nn.functional.pad(ids, (0, 1))
        for group in range(groups):
            rows = torch.arange(len(ids)).view(-1, groups, size)[:, group].flatten()
            scores = torch.stack([log_probs_of(ids[row, :-1]) for row in rows])
            for place, row in enumerate(rows):
                for token in ids[row - row % beams : row - row % size, -1]:
                    scores[place, token] -= penalty
            width = scores.shape[1]
            best, columns = (scores + totals[rows, None]).view(len(prompts), -1).topk(max(2, 1 + len(eos or ())) * size)
            own = tuple(paths[row] for row in rows) if keeps_indices else None
            step = scorer.process(
                ids[rows, :-1], best, columns % width, columns // width, **special, beam_indices=own, group_index=group
            )
            trace.append({**step, "is_done": scorer.is_done})
            parents = step["next_beam_indices"]
            ids[rows] = ids[rows[parents]]
            ids[rows, -1], totals[rows] = step["next_beam_tokens"], step["next_beam_scores"]
            for row, parent in zip(rows, parents, strict=True):
                paths[row] = (*own[parent], parent) if own else ()
    paths = tuple(paths) if keeps_indices else None
    return scorer.finalize(ids, totals, ids[:, -1], parents, max_length, **special, beam_indices=paths), trace


def holds(tokens, words):
    phrases_of = (word if isinstance(word[0], list) else [word] for word in words)
    starts = range(len(tokens))
    return all(any(tokens[at : at + len(one)] == one for one in phrases for at in starts) for phrases in phrases_of)
