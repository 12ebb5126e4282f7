"""Polishes a classical Chinese poem with bert-base-chinese, with stock and with hf_fastgen.

Each round masks every character in turn, finds the least likely one that has not had its turn, and refills it.
"""

import time
from collections.abc import Callable

import transformers

import hf_fastgen

# Li Bai's "Quiet Night Thought", with three wrong characters.
DRAFT = "床前明月灯，疑是地上糖。举头望明月，低头思故箱。"
ROUNDS = 10
# The 3,755 common characters of GB 2312.
COMMON = [bytes([0xB0 + index // 94, 0xA1 + index % 94]).decode("gb2312") for index in range(3755)]


def polish(fill: Callable, likelihoods: Callable[[list[str], list[str]], list[float]], allowed: list[str]) -> str:
    poem, places = DRAFT, [place for place, character in enumerate(DRAFT) if character.isalpha()]
    for _ in range(ROUNDS):
        texts = [f"{poem[:place]}[MASK]{poem[place + 1 :]}" for place in places]
        scores = likelihoods(texts, [poem[place] for place in places])
        worst = scores.index(min(scores))
        poem = texts[worst].replace("[MASK]", fill(texts[worst], targets=allowed, top_k=1)[0]["token_str"])
        del places[worst]
    return poem


def main() -> None:
    transformers.logging.set_verbosity_error()
    stock = transformers.pipeline("fill-mask", model="google-bert/bert-base-chinese")
    fast = hf_fastgen.FastFillMaskPipeline(stock.model, stock.tokenizer, device=stock.device)
    allowed = sorted(set(COMMON) & set(stock.tokenizer.get_vocab()))

    def one_by_one(texts: list[str], characters: list[str]) -> list[float]:
        return [stock(text, targets=own)[0]["score"] for text, own in zip(texts, characters, strict=True)]

    def at_once(texts: list[str], characters: list[str]) -> list[float]:
        return [row.item() for row in fast.score(texts, [[own] for own in characters])]

    print(f"{ROUNDS} rounds, {len(allowed):,} allowed characters\n{'draft':21}{DRAFT}")
    stock("[MASK]")  # warms up
    for label, fill, likelihoods in (("stock", stock, one_by_one), ("hf_fastgen", fast, at_once)):
        start = time.perf_counter()
        poem = polish(fill, likelihoods, allowed)
        print(f"{label:11}{time.perf_counter() - start:6.1f} s  {poem}")


if __name__ == "__main__":
    main()
