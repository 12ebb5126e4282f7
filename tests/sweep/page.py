"""Writes docs/architectures.md from the sweep's outcomes."""

import re
import textwrap

import transformers

from hf_fastgen.planning import plan

_TITLES = {
    "causal": "Causal",
    "image-text": "Vision-language",
    "seq2seq": "Sequence-to-sequence",
    "speech": "Speech",
    "masked": "Masked",
}
_COLUMNS = {
    "Rows leave": plan.DROPPING,
    "Prompt once": plan.PROMPT_ONCE,
    "Shared cache": plan.SHARED_CACHE,
    "No padding": plan.UNPADDED,
    "Prefix once": plan.PREFIX_ONCE,
    "`prefix_cache`": plan.PREFIX_CACHE,
    "Drafts": plan.DRAFTS,
    "Replay": plan.REPLAY,
}
_MASKED_COLUMNS = {"Head at the masks": "head at the masks", "Padded batches": "padding"}
# Names that do not follow from the class's.
_KNOWN_AS = {
    "deepseek_v3": "DeepSeek-V3, DeepSeek-R1",
    "gpt2": "GPT-2",
    "gpt_neox": "GPT-NeoX, Pythia",
    "gpt_oss": "gpt-oss",
    "gptj": "GPT-J",
    "llama": "Llama 1 to 3, SmolLM 1 and 2, TinyLlama",
    "phi3": "Phi-3, Phi-4",
    "qwen2": "Qwen2, Qwen2.5",
    "t5": "T5, Flan-T5",
    "m2m_100": "M2M100, NLLB",
    "marian": "Marian, OPUS-MT",
}
_SPELLINGS = {"Olmo": "OLMo", "Glm": "GLM", "Lfm": "LFM", "Deepseek": "DeepSeek-", "Moe": " MoE", "_": "."}
_INTRODUCTION = """Which [paths](decoding.md) each model type takes, on transformers {version}.
`explain` gives the answer for your own checkpoint and call.

`python -m tests.sweep --write --table docs/architectures.md` writes this page and the list that the code goes by. It
builds a tiny random model of each type, with the kinds of layers that its checkpoints have, and compares greedy search,
drafts, a prefix cache and beam search with stock, and a replay's bits with the model's own. The rows are very
uneven, share prefixes, and cross a sliding window and a dynamic RoPE threshold where the type has one. A ✓ is a path
that ran there and gave stock's answer. Vision-language types are swept on text. Of {count} causal types,
{rows:.0%} drop rows and compute a prompt once, and {shared:.0%} share the cache.

A type that is "not built" takes no path that needs testing: the sweep cannot shrink its config, or stock cannot run it
on text alone."""


def _name(model_type, outcome):
    name = re.sub(r"(For[A-Z]\w+|(With)?LMHead\w*|Decoder|Model)$", "", outcome.name)
    for old, new in _SPELLINGS.items():
        name = name.replace(old, new)
    return _KNOWN_AS.get(model_type, re.sub(r"^(Gemma|Llama|OLMo|Mistral|Ministral|Mamba)(\d)", r"\1 \2", name))


def _row(model_type, outcome, columns):
    closed = [path for path in (plan.LOOP, *columns.values()) if path in outcome.closed]
    reason = re.sub(r"^\w+ (is not known to|overrides)", r"it \1", outcome.closed[closed[0]]) if closed else ""
    marks = ["✓" if path in outcome.fast else "" for path in columns.values()]
    return f"| {' | '.join([_name(model_type, outcome), f'`{model_type}`', *marks, reason])} |"


def page(outcomes):
    causal = [one.fast for (kind, _), one in outcomes.items() if kind == "causal" and one.compared]
    rows = sum({plan.DROPPING, plan.PROMPT_ONCE} <= fast for fast in causal) / len(causal)
    shared = sum(plan.SHARED_CACHE in fast for fast in causal) / len(causal)
    text = _INTRODUCTION.format(version=transformers.__version__, count=len(causal), rows=rows, shared=shared)
    lines = [
        "# Architectures",
        *(f"\n{textwrap.fill(paragraph, 120, break_on_hyphens=False)}" for paragraph in text.split("\n\n")),
    ]
    for kind, title in _TITLES.items():
        own = {name: outcome for (of, name), outcome in sorted(outcomes.items()) if of == kind}
        columns = _MASKED_COLUMNS if kind == "masked" else _COLUMNS
        columns = {
            name: path for name, path in columns.items() if kind not in ("seq2seq", "speech") or "refix" not in name
        }
        lines += [f"\n## {title}\n", f"| Model | Type | {' | '.join(columns)} | Why not the first that is missing |"]
        lines += [
            "|---" * (len(columns) + 3) + "|",
            *(_row(*pair, columns) for pair in own.items() if pair[1].compared),
        ]
        if missing := [name for name, outcome in own.items() if not outcome.compared]:
            lines += ["", textwrap.fill(f"Not built: {', '.join(missing)}.", 120, break_on_hyphens=False)]
    return "\n".join(lines) + "\n"
