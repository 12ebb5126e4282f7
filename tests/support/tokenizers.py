"""Tiny tokenizers of each family, made without a download."""

import io
import json
import tempfile
from pathlib import Path

import sentencepiece
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import ByT5Tokenizer, M2M100Tokenizer, MarianTokenizer, PreTrainedTokenizerFast

CORPUS = [
    "abcdef the cat sat on the mat and the dog ran to the end",
    "stop stops stopped stopping, the end. The End!",
    "café naïve 世界 ab abab banana\n\nQ: A:",
] * 3
SPECIAL = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>", "mask_token": "<mask>"}
FAMILIES = ["byte_level", "byte_fallback", "sentencepiece", "wordpiece"]
# Stock's stop strings misread these, so they are held to `decode` alone. All but the first are written in Python.
OTHER_FAMILIES = ["word_ends", "marian", "m2m100", "byt5"]


def _slow_sentencepiece(family):
    model = io.BytesIO()
    options = dict(vocab_size=50, hard_vocab_limit=False, character_coverage=1.0, minloglevel=2, num_threads=1)
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(CORPUS), model_writer=model, **options)
    trained = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    pieces = ["<pad>", "</s>", "<unk>", "<s>", *map(trained.id_to_piece, range(3, len(trained)))]
    with tempfile.TemporaryDirectory() as folder:
        spm, vocabulary = Path(folder, "spm"), Path(folder, "vocab.json")
        spm.write_bytes(model.getvalue())
        vocabulary.write_text(json.dumps({piece: index for index, piece in enumerate(pieces)}))
        if family == "marian":
            return MarianTokenizer(str(spm), str(spm), str(vocabulary), bos_token="<s>")
        return M2M100Tokenizer(str(vocabulary), str(spm))


def tokenizer_of(family):
    """A new one each time, so that a test may edit it. The ids of the special tokens are 0 to 3."""
    if family in ("marian", "m2m100", "byt5"):
        return ByT5Tokenizer(extra_ids=0) if family == "byt5" else _slow_sentencepiece(family)
    special = list(SPECIAL.values())
    if family == "wordpiece":
        words = sorted({word for line in CORPUS for word in line.split()})
        letters = sorted(set("".join(words)))
        pieces = dict.fromkeys([*special, *letters, *(f"##{letter}" for letter in letters), "##ing", "##ed", *words])
        backend = Tokenizer(models.WordPiece({piece: index for index, piece in enumerate(pieces)}, unk_token="<unk>"))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    elif family == "word_ends":
        backend = Tokenizer(models.BPE(unk_token="<unk>", end_of_word_suffix="</w>"))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.BPEDecoder()
        options = dict(vocab_size=70, special_tokens=special, end_of_word_suffix="</w>", show_progress=False)
        backend.train_from_iterator([*CORPUS, " ".join("abcdefghijklmnopqrstuvwxyz")], trainers.BpeTrainer(**options))
    elif family == "byte_level":
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=300, special_tokens=special, initial_alphabet=alphabet, show_progress=False
        )
        backend.train_from_iterator(CORPUS, trainer)
    else:
        has_bytes = family == "byte_fallback"
        words = sorted({word for line in CORPUS for word in line.split() if word.isascii()})
        letters = sorted(set("".join(words if has_bytes else CORPUS)) - {" "})
        pieces = [*special, "▁", *letters, "ab", "an", "ing", *(f"▁{word}" for word in words)]
        pieces += [f"<0x{byte:02X}>" for byte in range(256)] if has_bytes else []
        backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 2, has_bytes))
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        backend.decoder = decoders.Sequence(steps) if has_bytes else decoders.Metaspace()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_input_names=["input_ids", "attention_mask"],
        clean_up_tokenization_spaces=False,
        **SPECIAL,
    )
