"""What to change, for each common reason that closes a path."""

import re

# Paths that had nothing to gain.
_HARMLESS = re.compile(
    "there is one input|no two rows|there is no faster version|passed by the caller, so it runs|worth a pass"
    "|uses beam search|too large to gain|it serves|depend on the encoder's input"
)
# The first pattern that is found in the reason decides.
_ADVICE = {
    "`fastgen` is": "Remove `fastgen=` from the call or its config.",
    'needs `batch_size="auto"`|^`batch_size` is': 'Pass `batch_size="auto"` to the pipeline.',
    "speculate=True|rounds differently": "Pass `speculate=True`, if the rounding may differ from stock's.",
    "fast_matmul=True": "Pass `fast_matmul=True` to `install()`, if `--compare` then shows a gain.",
    "gradient checkpointing": "Turn gradient checkpointing off while generating.",
    "ends in padding|at the left": 'Load the tokenizer with `padding_side="left"`.',
    "training mode|dropout": "Call `model.eval()` before generating.",
    "hook": "Remove the hook while generating, unless it has to see each pass.",
    "is compiled": "Generate with the model that is not compiled, or keep it if its shapes seldom change.",
    "looked up before": "Call `model.generate` itself, not a copy of it that was taken earlier.",
    "attentions or hidden states": "Leave out `output_attentions` and `output_hidden_states`.",
    "attention kernel": 'Load the model with `attn_implementation="sdpa"`.',
    "supplied the cache": "Pass no cache, and run with `--prefix-cache 2GiB` to reuse earlier turns.",
    "the cache is|`cache_implementation`": "Leave out `cache_implementation`.",
    "`use_cache` is False": "Pass `use_cache=True`.",
    "no pad or EOS token": "Pass `pad_token_id=`.",
    "`top_k` is off": "Pass a `top_k`, such as 50, if the distribution may be cut there.",
    "assisted generation": "Leave out the assistant. Drafts from the text so far need none.",
    "`max_length` would count": "Pass `max_new_tokens` in place of `max_length`.",
    "the call has `streamer`": "Use `hf_fastgen.stream(pipeline, prompts)` in place of the streamer.",
    "the caller passed": "Use an option of `generate`, or one of hf_fastgen's classes, in its place.",
    "`custom_generate`": "Leave out `custom_generate`. Beam groups and forced words are built in.",
    "continuous batching": 'Use the text-generation pipeline with `batch_size="auto"`.',
    "prompt tuning": "Use an adapter that leaves the inputs alone, such as LoRA.",
    "is not transformers'|has a replaced|another library|overrides|of its own|is its own": (
        "Use transformers' own class, without `trust_remote_code` or another library's patches."
    ),
    r"^`\w+` is set": "Leave that setting out, unless you need it.",
}
_NOTHING = "Nothing in the call: it follows from the model or the job."


def is_harmless(reason: str) -> bool:
    return bool(_HARMLESS.search(reason))


def advice_for(reason: str) -> str:
    return next((advice for pattern, advice in _ADVICE.items() if re.search(pattern, reason)), _NOTHING)
