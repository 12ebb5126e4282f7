"""Sets up a call's drafts."""

from transformers import GenerationConfig

from hf_fastgen.drafts.costs import draft_costs
from hf_fastgen.drafts.ngrams import NgramIndex, NgramProposer
from hf_fastgen.drafts.verifier import DraftRow, Verifier
from hf_fastgen.planning.call import Call
from hf_fastgen.planning.plan import DRAFTS, Plan
from hf_fastgen.processors.replacements import are_token_ids
from hf_fastgen.runner.feeders import DirectFeeder
from hf_fastgen.utils.device import is_host

_POSITION_LIMITS = "max_position_embeddings", "max_target_positions", "max_seq_len"


def with_drafts(call: Call, config: GenerationConfig, plan: Plan, feeder: DirectFeeder) -> DirectFeeder:
    if not plan.takes(DRAFTS) or plan.ids is None or plan.max_new_tokens < 3:
        return feeder
    prompts = [prompt.tolist() for prompt in (plan.ids if plan.prefill is None else plan.prefill.prompts)]
    text_config = call.model.config.get_text_config(decoder=True)
    positions = min(getattr(text_config, name, None) or 2**31 for name in _POSITION_LIMITS)
    limits = call.per_row.values("max_new_tokens", plan.max_new_tokens) or [plan.max_new_tokens] * len(
        plan.prompt_of_row
    )
    rows = []
    for group, limit in zip(plan.prompt_of_row, limits, strict=True):
        prompt = prompts[group]
        # A row's last token is never fed, and some models start their positions at 2.
        rows.append(DraftRow(list(prompt), min(len(prompt) + limit - 1, positions - 2), known=len(prompt)))
    proposer = _ngram_proposer(call, config, plan, prompts)
    cost_of = draft_costs(call.model, feeder.cache.device, plan.is_rowwise)
    runs_ahead = plan.is_ragged and is_host(feeder.cache.device)  # it takes a further read
    return Verifier(feeder, proposer, rows, cost_of, runs_ahead, call.lookup_tokens)


def _ngram_proposer(call: Call, config: GenerationConfig, plan: Plan, prompts: list[list[int]]) -> NgramProposer:
    model, repeats = call.model, config.num_return_sequences
    indexes = [NgramIndex(bool(config.do_sample)) for _ in prompts]
    sources = call.processor_arguments.get("encoder_input_ids") if model.config.is_encoder_decoder else None
    if sources is not None and are_token_ids(sources) and len(sources) * repeats == len(plan.prompt_of_row):
        for group, source in dict(zip(plan.prompt_of_row[::repeats], sources.tolist(), strict=True)).items():
            indexes[group].read(source)
    for index, prompt in zip(indexes, prompts, strict=True):
        index.read(prompt)
    # A source, or an image's placeholder, may hold ids that the decoder does not have.
    vocabulary = getattr(model.get_output_embeddings(), "out_features", None) or 2**31
    return NgramProposer([indexes[group] for group in plan.prompt_of_row], vocabulary)
