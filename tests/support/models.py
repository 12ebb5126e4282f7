"""Tiny random models, and inputs for them."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoModelForSpeechSeq2Seq

PAD, EOS, VOCABULARY = 0, 1, 48
_LLAMA = dict(
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=8,
    initializer_range=0.3,
)
_EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16, shared_expert_intermediate_size=16)
_BART = dict(
    d_model=32,
    encoder_layers=1,
    decoder_layers=2,
    encoder_attention_heads=4,
    decoder_attention_heads=4,
    encoder_ffn_dim=48,
    decoder_ffn_dim=48,
    init_std=0.3,
    decoder_start_token_id=2,
)
_T5 = dict(d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4, decoder_start_token_id=PAD, initializer_factor=2.0)
SETTINGS = {
    "gpt2": dict(n_embd=32, n_layer=2, n_head=4, initializer_range=0.3),
    "t5": _T5,
    "mt5": {**_T5, "initializer_factor": 0.8},
    "bart": {**_BART, "forced_eos_token_id": None},
    "mbart": {**_BART, "forced_eos_token_id": None},
    "m2m_100": _BART,
    "pegasus": {**_BART, "forced_eos_token_id": None},
    "bloom": dict(hidden_size=32, n_layer=2, n_head=4, initializer_range=0.3),
    "opt": dict(
        hidden_size=32, word_embed_proj_dim=32, ffn_dim=48, num_hidden_layers=2, num_attention_heads=4, init_std=0.3
    ),
    **dict.fromkeys(["qwen2_moe", "qwen3_moe"], {**_LLAMA, **_EXPERTS}),
    "lfm2": {**_LLAMA, "layer_types": ["conv", "full_attention"]},
    "marian": {**_BART, "forced_eos_token_id": None, "decoder_vocab_size": VOCABULARY},
    "whisper": {**_BART, "num_mel_bins": 8, "max_source_positions": 10, "begin_suppress_tokens": [5, EOS]},
}
FAMILIES = ["gpt2", "llama", "t5", "bart", "whisper"]


def tiny_model(family, device="cpu", **overrides):
    """Weights are large enough that the next token depends on the whole context."""
    torch.manual_seed(0)
    ids = dict(vocab_size=VOCABULARY, pad_token_id=PAD, eos_token_id=EOS, bos_token_id=2)
    config = AutoConfig.for_model(family, **{**ids, **SETTINGS.get(family, _LLAMA), **overrides})
    auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    return (AutoModelForSpeechSeq2Seq if family == "whisper" else auto).from_config(config).to(device).eval()


def inputs_for(model, lengths=(7, 4, 6), seed=0):
    if model.config.model_type != "whisper":
        return ragged_ids(model, lengths, seed)
    features = torch.randn(len(lengths), 8, 20, generator=torch.Generator().manual_seed(seed))
    return {"input_features": features.to(model.device)}


def ragged_ids(model, lengths, seed=0):
    """Padded on the side that the model wants."""
    generator = torch.Generator().manual_seed(seed)
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    mask = mask if model.config.is_encoder_decoder else mask.flip(1)
    ids = torch.randint(4, VOCABULARY, mask.shape, generator=generator) * mask
    return {"input_ids": ids.to(model.device), "attention_mask": mask.to(model.device)}


def random_ids(length, seed):
    return torch.randint(10, VOCABULARY, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def left_padded(prompts, device="cpu"):
    width = max(map(len, prompts))
    ids = torch.tensor([[PAD] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)
    return {"input_ids": ids, "attention_mask": mask}
