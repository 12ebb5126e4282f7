"""The jobs that `--compare` times. Each gives a list of answers, and none depends on a draw."""

from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase, pipeline

from hf_fastgen.planning.model.facts import ModelFacts

Workloads = dict[str, Callable[[], list]]

_SENTENCES = (
    "The harbour reopened on Monday after a week of storms.",
    "Fishing boats were the first to leave, well before sunrise, and most of them came back with full nets by noon.",
    "The ferry still has a damaged ramp.",
    "Engineers expect that the repair will take until spring, because one of the parts has to be made by hand.",
    "Until then, the island gets its post by helicopter.",
    "Shops there have run out of flour, but not of fish.",
    "The council will meet on Friday to decide who pays for a higher wall, a question that it has put off twice.",
    "Nobody was hurt.",
)
_TEXT_TOKENS = 192


def generation_workloads(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, max_new_tokens: int) -> Workloads:
    is_seq2seq = model.config.is_encoder_decoder
    tokenizer.padding_side = "right" if is_seq2seq else "left"
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    facts = ModelFacts(model)
    positions = facts.encoder_positions if is_seq2seq else facts.positions
    ids = tokenizer.encode(" ".join(_SENTENCES * 2), add_special_tokens=False)
    text = tokenizer.decode(ids[: int(min(_TEXT_TOKENS, positions / 4))])
    greedy = dict(do_sample=False, num_beams=1, max_new_tokens=max_new_tokens, pad_token_id=tokenizer.pad_token_id)

    def generating(prompts: list[str], **options: Any) -> Callable[[], list]:
        inputs = tokenizer(prompts, padding=True, return_tensors="pt", return_token_type_ids=False).to(model.device)
        return lambda: model.generate(**inputs, **{**greedy, **options}, return_dict_in_generate=False).tolist()

    workloads = {
        "One prompt": generating([_SENTENCES[0]]),
        "8 prompts of mixed lengths": generating([text, *_SENTENCES[1:]]),
        "4 prompts that begin with one text": generating([f"{text} {ending}" for ending in _SENTENCES[:4]]),
        "4 beams on a long prompt": generating([text], num_beams=4),
    }
    if not is_seq2seq:
        generator = pipeline("text-generation", model, tokenizer=tokenizer, device=model.device)
        workloads["The pipeline on a list of 8 prompts"] = lambda: generator(list(_SENTENCES), **greedy)
    return workloads


def fill_mask_workloads(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Workloads:
    words = [sentence.split() for sentence in _SENTENCES]
    texts = [" ".join([*row[:place], tokenizer.mask_token, *row[place + 1 :]]) for row in words for place in range(3)]

    def filling(inputs: list[str]) -> Callable[[], list]:
        def work() -> list:
            # Made here, since `install` decides its class.
            fill_mask = pipeline("fill-mask", model, tokenizer=tokenizer, device=model.device)
            return [[answer["sequence"] for answer in answers] for answers in fill_mask(inputs, top_k=2)]

        return work

    return {"Fill-mask on 2 texts": filling(texts[:2]), f"Fill-mask on {len(texts)} texts": filling(texts)}
