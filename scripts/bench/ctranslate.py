"""The optional CTranslate2 column. It runs in float32, and its answers are not checked: its search differs."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from bench.context import Context


def variant(context: Context, name: str, options: dict[str, Any]) -> dict[str, Callable[[], Any]]:
    if context.ctranslate2_models is None:
        return {}
    import ctranslate2

    folder = context.ctranslate2_models / name.replace("/", "--")
    if not (folder / "model.bin").exists():
        ctranslate2.converters.TransformersConverter(name).convert(str(folder), force=True)
    tokenizer, config = AutoTokenizer.from_pretrained(name), GenerationConfig.from_pretrained(name)
    rows = zip(options["input_ids"], options["attention_mask"], strict=True)
    tokens = [tokenizer.convert_ids_to_tokens(ids[mask.bool()].tolist()) for ids, mask in rows]
    engine = {"device": context.device.type, "compute_type": "float32", "intra_threads": torch.get_num_threads()}
    search = {"beam_size": options.get("num_beams", 1), "no_repeat_ngram_size": config.no_repeat_ngram_size or 0}
    least, most = options.get("min_new_tokens", 0), options["max_new_tokens"]
    if AutoConfig.from_pretrained(name).is_encoder_decoder:
        translator = ctranslate2.Translator(str(folder), **engine)
        search.update(min_decoding_length=least, max_decoding_length=most)
        return {"CTranslate2": lambda: translator.translate_batch(tokens, **search)}
    generator = ctranslate2.Generator(str(folder), **engine)
    search.update(min_length=least, max_length=most, include_prompt_in_result=False)
    return {"CTranslate2": lambda: generator.generate_batch(tokens, **search)}
