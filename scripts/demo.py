"""Shows stock transformers beside hf_fastgen: answers, whether they are equal, and times."""

import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from bench.context import DEFAULT_TEXT, Context
from bench.fill_mask import same_answers
from bench.generation import generate_with
from bench.steps import banned_sequences

import hf_fastgen


def compare(title: str, variants: dict[str, Callable], show: Callable[[Any], str], are_equal: Callable) -> bool:
    print(f"\n{title}")
    answers, seconds = [], []
    for label, call in zip(("stock", "hf_fastgen"), variants.values(), strict=True):
        call()  # warms up
        start = time.perf_counter()
        answers.append(call())
        seconds.append(time.perf_counter() - start)
        print(f"  {label:11}{seconds[-1]:6.2f} s  {show(answers[-1])!r}")
    is_equal = are_equal(*answers)
    print(f"  equal: {'yes' if is_equal else 'NO'}, {seconds[0] / seconds[1]:.1f}x as fast")
    return is_equal


def main() -> None:
    transformers.logging.set_verbosity_error()
    context = Context(torch.device("cpu"), DEFAULT_TEXT.read_text(encoding="utf-8"))
    model, tokenizer = context.load("distilbert/distilgpt2")
    stock = transformers.pipeline("fill-mask", model="distilbert/distilbert-base-uncased", device="cpu")
    with hf_fastgen.install():
        fast = transformers.pipeline("fill-mask", model=stock.model, tokenizer=stock.tokenizer, device="cpu")

    def generation(title: str, inputs: Any, **options: Any) -> bool:
        variants = generate_with(model, **inputs, **options, max_new_tokens=16, tokenizer=tokenizer)
        start = inputs.input_ids.shape[1]
        return compare(title, variants, lambda ids: tokenizer.decode(ids[0, start:]), torch.equal)

    prompt = tokenizer("The Statue of Liberty is in", return_tensors="pt")
    texts = [sentence.replace(sentence.split()[1], "[MASK]", 1) for sentence in context.sentences(32)]
    results = [
        generation("50,000 bans and a stop string", prompt, bad_words_ids=banned_sequences(50_000), stop_strings="."),
        generation("4 beams on a prompt of 512 tokens", context.articles(tokenizer, 1, 512), num_beams=4),
        compare(
            "Fill-mask on 32 sentences",
            {"stock": lambda: stock(texts), "fast": lambda: fast(texts)},
            lambda answers: answers[0][0]["sequence"],
            same_answers,
        ),
    ]
    raise SystemExit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
