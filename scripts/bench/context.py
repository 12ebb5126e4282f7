"""The texts and models that workloads run on."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

DEFAULT_TEXT = Path(__file__).with_name("text.txt")


@dataclass
class Context:
    device: torch.device
    text: str  # a sentence a line, and a blank line between articles
    ctranslate2_models: Path | None = None  # where converted models are kept, if that column is wanted
    phrases: Path | None = None
    has_random_weights: bool = False
    gguf: Path | None = None  # SmolLM2-135M-Instruct of any type, if llama.cpp's column is wanted
    larger_gguf: Path | None = None  # Qwen3-0.6B, for the same column
    dtype: torch.dtype | None = None  # without one, each checkpoint is as it loads
    dtypes: set[torch.dtype] = field(default_factory=set)  # of the models that were placed
    fraction: float = 1  # of the long lists, on which stock takes minutes

    def part_of(self, count: int) -> int:
        return max(round(count * self.fraction), 1)

    @property
    def dtype_option(self) -> dict[str, torch.dtype]:
        return {} if self.dtype is None else {"dtype": self.dtype}

    def place(self, model: Any) -> Any:
        """Moves the model to the device, and notes its dtype, which decides the targets that apply."""
        self.dtypes.add(model.dtype)
        return model.to(self.device)

    def sentences(self, count: int) -> list[str]:
        lines = [line.strip() for line in self.text.splitlines() if line.strip()]
        if not lines:
            raise SystemExit("The file given as --text holds no text.")
        return [lines[index % len(lines)] for index in range(count)]

    def articles(self, tokenizer: Any, count: int, length: int) -> Any:
        """The longest articles, cut to `length` tokens. One that is too short runs on into the next ones."""
        articles = sorted((" ".join(article.split()) for article in self.text.split("\n\n")), key=len, reverse=True)
        texts = [" ".join((articles * (count + length))[first : first + length // 8 + 1]) for first in range(count)]
        return tokenizer(texts, truncation=True, max_length=length, return_tensors="pt").to(self.device)

    def load(self, name: str) -> tuple[Any, Any]:
        is_seq2seq = AutoConfig.from_pretrained(name).is_encoder_decoder
        auto = AutoModelForSeq2SeqLM if is_seq2seq else AutoModelForCausalLM
        model = self.place(auto.from_pretrained(name, **self.dtype_option))
        tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right" if is_seq2seq else "left")
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
            model.generation_config.pad_token_id = tokenizer.eos_token_id
        return model, tokenizer
