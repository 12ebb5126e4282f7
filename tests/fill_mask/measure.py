"""Measures which fast paths are exact for each masked language model. Run it under each tested transformers."""

import copy
import dataclasses
import json
import re
import warnings

import numpy as np
import torch
import transformers

from hf_fastgen.tasks.fill_mask import tested
from hf_fastgen.tasks.fill_mask.batching import collate
from hf_fastgen.tasks.fill_mask.heads import limits_of, logits_of, states_at
from hf_fastgen.tasks.fill_mask.tested import Traits
from tests.sweep.tiny import KINDS, candidates

# What checkpoints set, and a default config or a short text would not show. Each is tried where a config has its keys.
_SETTINGS = [
    {"token_dropout": True, "position_embedding_type": "rotary", "mask_token_id": 3},
    {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "share_att_key": True, "conv_kernel_size": 3},
    {"legacy": False, "tie_word_embeddings": False},
    {"quant_mode": True},
    {"use_bottleneck_attention": True},
    {"local_attn_chunk_length": 4},
    {"attention_window": 4},
    {"local_attention": 4},
    {"num_hidden_groups": 2},
    {"causal": True},
]
_LENGTHS, _PLACES, _TOKENS = (24, 7, 13, 4), [(0, 2), (0, 23), (1, 6), (2, 0), (2, 5), (3, 1)], np.array([5, 9, 70])


def _models(model_type):
    """Tiny models of the type that stock can run, each with texts and stock's logits for them."""
    for build in candidates("masked", model_type, "plain"):
        try:
            yield (first := _with_answers(build()))
        except Exception:
            continue
        for settings in _SETTINGS:
            config = copy.deepcopy(first[0].config)
            if hasattr(config, next(iter(settings))):
                config.update(settings)
                try:
                    yield _with_answers(type(first[0])(config).eval())
                except Exception:
                    continue
        return


def _with_answers(model):
    torch.manual_seed(0)
    for parameter in model.parameters():  # a bias or a padding embedding of 0 would hide a dependence
        parameter.add_(torch.randn_like(parameter), alpha=0.05)
    texts = [torch.randint(4, 100, (1, length)) for length in _LENGTHS]
    texts[0][0, 2] = texts[1][0, 6] = 3
    texts = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in texts]
    logits = [model(**text).logits[0] for text in texts]
    return model, texts, torch.stack([logits[row][place] for row, place in _PLACES])


def _is_exact(case, traits, tokens=None):
    model, texts, expected = case
    limits = limits_of(model, traits)
    assert limits.batching is None, limits.batching
    batches = [(texts, _PLACES)]
    if not traits.padding:
        batches = [([text] * 2, [(1, place) for at, place in _PLACES if at == row]) for row, text in enumerate(texts)]
    try:
        states = [
            states_at(model, collate(some, getattr(model.config, "pad_token_id", 0) or 0), at, limits)
            for some, at in batches
        ]
        found = logits_of(model, torch.cat(states), limits, tokens)
    except Exception:
        return False
    expected = expected if tokens is None else expected[:, tokens]
    return found.shape == expected.shape and (found - expected).abs().max() <= 5e-5 * expected.abs().max()


def _reads_context(case):
    """Without its CUDA kernel, MRA's attention gives 0, and every path would seem exact."""
    model, texts, expected = case
    ids = texts[0]["input_ids"].clone()
    ids[0, 1] += 1
    return not torch.allclose(model(**{**texts[0], "input_ids": ids}).logits[0, 2], expected[0], atol=1e-5)


def _last_linears(case):
    """The paths of the linear layers in the last entry of a list, in the order in which they last run."""
    (model, texts, _), order, hooks = case, {}, []
    base = model.base_model
    for path, module in base.named_modules():
        found = re.fullmatch(r"(.*?)\.(\d+)\.(.*)", path)
        if found and type(module) is torch.nn.Linear and int(found[2]) == len(base.get_submodule(found[1])) - 1:

            def note(_, args, name=f"{found[1]}.-1.{found[3]}"):
                order.pop(name, None)
                order[name] = args[0].shape[:-1] == texts[0]["input_ids"].shape

            hooks.append(module.register_forward_pre_hook(note))
    base(**texts[0])
    for hook in hooks:
        hook.remove()
    return order


@torch.no_grad()
def measure(model_type):
    """The name of the type's class and its traits, or None if no tiny model of it can be judged."""
    cases = [*_models(model_type)]
    if not cases or not _reads_context(cases[0]):
        return None

    def holds(traits, tokens=None):
        return all(_is_exact(case, traits, tokens) for case in cases)

    head, padding, tail = holds(Traits(head=True)), holds(Traits(padding=True)), ()
    if head and padding:  # where padding matters, positions mix in ways that no one layer shows
        for path, has_batchs_shape in reversed(_last_linears(cases[0]).items()):
            if not (has_batchs_shape and holds(Traits(head=True, padding=True, tail=(path, *tail)))):
                break
            tail = (path, *tail)
    columns = head and holds(Traits(head=True, columns=True), _TOKENS)
    return type(cases[0][0]).__name__, Traits(head, columns, padding, tail)


def write():
    """Replaces the installed version's part of the table."""
    found = sorted(filter(None, map(measure, KINDS["masked"][1])), key=lambda pair: pair[0])
    tables = json.loads(tested.TABLE.read_text(encoding="utf-8"))
    tables[transformers.__version__] = {
        name: {trait: value for trait, value in dataclasses.asdict(traits).items() if value} for name, traits in found
    }

    def part(version):
        lines = ",\n".join(f'    "{name}": {json.dumps(traits)}' for name, traits in tables[version].items())
        return f'  "{version}": {{\n{lines}\n  }}'

    tested.TABLE.write_text("{\n" + ",\n".join(map(part, sorted(tables))) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    write()
