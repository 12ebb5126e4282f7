"""Sets up a call's drafts."""

import torch
from transformers import GenerationConfig

from hf_fastgen.controls.processors.replacements import are_token_ids
from hf_fastgen.engine.drafts.assistant import AssistantProposer
from hf_fastgen.engine.drafts.assistant_runner import AssistantRunner
from hf_fastgen.engine.drafts.constrained import with_constraints
from hf_fastgen.engine.drafts.costs import Pricing, draft_costs
from hf_fastgen.engine.drafts.ngrams import NgramIndex, NgramProposer
from hf_fastgen.engine.drafts.proposer import Proposer
from hf_fastgen.engine.drafts.verifier import DraftRow, Verifier
from hf_fastgen.planning.call import Call
from hf_fastgen.planning.plan import ATTENTION, DRAFTS, Plan
from hf_fastgen.planning.planner import is_large_batch
from hf_fastgen.planning.reasons import assistants
from hf_fastgen.runtime.runner.feeders import DirectFeeder
from hf_fastgen.utils.device import is_host

_WIDEST = 16


def with_drafts(call: Call, config: GenerationConfig, plan: Plan, feeder: DirectFeeder) -> DirectFeeder:
    feeding, device = plan.feeding, feeder.cache.device
    if not plan.takes(DRAFTS) or feeding.ids is None or feeding.max_new_tokens < 3:
        return feeder
    prompts = [prompt.tolist() for prompt in (feeding.ids if feeding.prefill is None else feeding.prefill.prompts)]
    size = len(feeding.prompt_of_row)
    limits = call.per_row.values("max_new_tokens", feeding.max_new_tokens) or [feeding.max_new_tokens] * size
    rows = []
    for number, limit in zip(feeding.prompt_of_row, limits, strict=True):
        prompt = prompts[number]
        most_fed = min(len(prompt) + limit - 1, call.facts.positions)  # a row's last token is never fed
        rows.append(DraftRow(list(prompt), int(most_fed), known=len(prompt)))
    # A batch may be too large for all guesses but the assistant's.
    is_assisted_only = call.assistant is not None and is_large_batch(size, device) and not call.speed_option(DRAFTS)
    proposer = Proposer() if is_assisted_only else _ngram_proposer(call, config, feeding.prompt_of_row, prompts)
    proposer = with_constraints(proposer, call.processors, [row.tokens for row in rows])
    pricing = _pricing(call, plan, device)
    if call.assistant is not None:
        proposer = _assistant_proposer(call, call.assistant, config, plan, proposer, pricing, limits, device)
    return Verifier(feeder, proposer, rows, pricing, plan.is_rowwise)


def _pricing(call: Call, plan: Plan, device: torch.device) -> Pricing:
    # Unless it runs token by token, each width of a pass needs its own recording, so there are few.
    widths = range(1, _WIDEST + 1) if plan.is_rowwise else (1, 2, 4, 8, _WIDEST)
    return Pricing(
        draft_costs(call.model, device, plan.is_rowwise, plan.takes(ATTENTION)),
        sorted({min(width, (call.lookup_tokens or _WIDEST) + 1) for width in widths}),
        runs_ahead=plan.feeding.is_ragged and is_host(device),  # on an accelerator it would take a further read
    )


def _assistant_proposer(
    call: Call,
    assistant: Call,
    config: GenerationConfig,
    plan: Plan,
    inner: Proposer,
    pricing: Pricing,
    limits: list[int],
    device: torch.device,
) -> AssistantProposer:
    share = assistants.step_cost(assistant.model, call.model)
    assistant_cost = draft_costs(assistant.model, device, is_rowwise=False)
    lengths = (getattr(source, "num_assistant_tokens", None) for source in (config, assistant.model.generation_config))
    return AssistantProposer(
        inner,
        AssistantRunner(assistant, plan, device, call.facts.fed_vocabulary),
        pricing,
        cost_of=lambda tokens: share * assistant_cost(tokens),
        prompt_cost=draft_costs(call.model, device, is_rowwise=False)(call.tally.fed),
        limits=limits,
        is_sampled=any(call.per_row.values("do_sample", config.do_sample) or [config.do_sample]),
        longest=int(min(filter(None, lengths), default=_WIDEST)),
    )


def _ngram_proposer(call: Call, config: GenerationConfig, prompt_of_row: list[int], prompts: list) -> NgramProposer:
    repeats = config.num_return_sequences
    indexes = [NgramIndex(bool(config.do_sample)) for _ in prompts]
    sources = call.processor_arguments.get("encoder_input_ids") if call.model.config.is_encoder_decoder else None
    if sources is not None and are_token_ids(sources) and len(sources) * repeats == len(prompt_of_row):
        source_of_prompt = dict(zip(prompt_of_row[::repeats], sources.tolist(), strict=True))
        for number, source in source_of_prompt.items():
            indexes[number].read(source)
    for index, prompt in zip(indexes, prompts, strict=True):
        index.read(prompt)
    # A source, or an image's placeholder, may hold ids that the decoder does not have.
    return NgramProposer([indexes[number] for number in prompt_of_row], call.facts.vocabulary)
