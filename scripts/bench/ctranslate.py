"""The optional CTranslate2 column. It runs in float32, and its answers are not checked: its search differs."""

import functools
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from bench.context import Context


@functools.cache
def _engine(name: str, folder: Path, is_seq2seq: bool, device: str, threads: int) -> Callable:
    import ctranslate2

    if not (folder / "model.bin").exists():
        ctranslate2.converters.TransformersConverter(name).convert(str(folder), force=True)
    settings = {"device": device, "compute_type": "float32", "intra_threads": threads}
    if is_seq2seq:
        return ctranslate2.Translator(str(folder), **settings).translate_batch
    return ctranslate2.Generator(str(folder), **settings).generate_batch


def _run(engine: tuple, tokens: list[list[str]], search: dict[str, Any]) -> None:
    _engine(*engine)(tokens, **search)


def variant(context: Context, name: str, options: dict[str, Any]) -> dict[str, Callable[[], Any]]:
    """In a process of its own. Once it has run in ours, torch's threaded ops are slower there."""
    if context.ctranslate2_models is None:
        return {}
    tokenizer, config = AutoTokenizer.from_pretrained(name), GenerationConfig.from_pretrained(name)
    rows = zip(options["input_ids"], options["attention_mask"], strict=True)
    tokens = [tokenizer.convert_ids_to_tokens(ids[mask.bool()].tolist()) for ids, mask in rows]
    search = {"beam_size": options.get("num_beams", 1), "no_repeat_ngram_size": config.no_repeat_ngram_size or 0}
    least, most = options.get("min_new_tokens", 0), options["max_new_tokens"]
    if is_seq2seq := AutoConfig.from_pretrained(name).is_encoder_decoder:
        search.update(min_decoding_length=least, max_decoding_length=most)
    else:
        search.update(min_length=least, max_length=most, include_prompt_in_result=False)
    folder = context.ctranslate2_models / name.replace("/", "--")
    engine = name, folder, is_seq2seq, context.device.type, torch.get_num_threads()
    process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    process.submit(_run, engine, tokens[:1], search).result()  # so that no run pays for loading the model
    return {"CTranslate2": lambda: process.submit(_run, engine, tokens, search).result()}
