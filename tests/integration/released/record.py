"""Records what a release saves and draws. The data here is that of 0.1.0.

Run it as a script with that release on the path, once for each tested version of transformers.
"""

import json
import pickle
import re
import zlib
from pathlib import Path

import numpy as np
import torch
import transformers

import hf_fastgen
from tests.support.models import inputs_for, tiny_model
from tests.support.tokenizers import tokenizer_of

HERE = Path(__file__).parent
SAMPLED = dict(do_sample=True, max_new_tokens=8, top_k=20)
SAVED = dict(
    SAMPLED, seed=7, presence_penalty=0.5, bad_words=["ab", "cat"], repetition_window=4, repetition_penalty=1.3
)
ROWS = [{"seed": 3}, {"do_sample": False}, {"seed": 4, "temperature": 2.0, "max_new_tokens": 4}]
DRAWS = {
    "global": dict,
    "seed": lambda: dict(seed=1),
    "generator": lambda: dict(seed=torch.Generator().manual_seed(2)),
    "whole vocabulary": lambda: dict(seed=1, top_k=0),
    "nucleus": lambda: dict(seed=1, top_k=0, top_p=0.9, temperature=1.5),
    "global nucleus": lambda: dict(top_k=0, top_p=0.9, min_p=0.01),
    "samples": lambda: dict(seed=1, num_return_sequences=3, eos_token_id=[1, 5, 6, 7, 8, 9]),
    "global samples": lambda: dict(num_return_sequences=3, eos_token_id=[1, 5, 6, 7, 8, 9]),
    "per_row": lambda: dict(per_row=ROWS),
    "beams": lambda: dict(seed=1, num_beams=3),
    "global beams": lambda: dict(num_beams=3),
}


def model_of(family):
    """With weights that do not depend on how transformers initialises them."""
    model = tiny_model(family, vocab_size=64)
    for name, weight in model.named_parameters():
        noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(weight.shape) * 0.2
        weight.data = torch.tensor(noise + (weight.dim() == 1 and name.endswith("weight")), dtype=torch.float32)
    return model


def drawn(family, case):
    model = model_of(family)
    torch.manual_seed(5)
    with hf_fastgen.install():
        calls = [((7, 4, 6), DRAWS[case]())] + [((5,), DRAWS[case]())] * (case != "per_row")
        return [model.generate(**inputs_for(model, lengths), **SAMPLED | more).tolist() for lengths, more in calls]


def tokens_under(config):
    model = model_of("gpt2")
    return model.generate(**inputs_for(model), generation_config=config, tokenizer=tokenizer_of("wordpiece")).tolist()


def configs():
    make = hf_fastgen.FastGenerationConfig
    yield "plain", make(**SAVED)
    yield "generator", make(**SAMPLED, seed=torch.Generator().manual_seed(3))
    beams = dict(num_beams=3, max_new_tokens=6, beam_merge="text", brevity_penalty="t5", length_penalty=2.0)
    yield "scorer", make(**beams, beam_scorer=hf_fastgen.FastBeamScorer)
    with hf_fastgen.install():
        generator = transformers.pipeline(
            "text-generation", model_of("gpt2"), tokenizer=tokenizer_of("wordpiece"), **SAVED
        )
    if "generation_config" in vars(generator):  # newer pipelines have none
        yield "pipeline", generator.generation_config


def main():
    folder = HERE / transformers.__version__
    hf_fastgen.FastGenerationConfig(**SAVED).save_pretrained(folder)
    tokens = {f"{family} {case}": drawn(family, case) for family in ("gpt2", "llama", "t5") for case in DRAWS}
    for name, config in configs():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(config))
        tokens[name] = tokens_under(config)
    lines = ",\n".join(f"{json.dumps(name)}:{json.dumps(ids, separators=(',', ':'))}" for name, ids in tokens.items())
    (folder / "tokens.json").write_text(f"{{\n{lines}\n}}\n")

    root = Path(hf_fastgen.__file__).parent.parent
    for page in (root / "README.md", *(root / "docs").glob("*.md")):
        if blocks := re.findall(r"```python\n.*?```\n", page.read_text(encoding="utf-8"), re.DOTALL):
            (HERE / "examples" / f"{page.stem}.txt").write_text("".join(blocks), encoding="utf-8")


if __name__ == "__main__":
    main()
