"""Builds a tiny random model of any architecture, by shrinking the sizes in its default config."""

import copy
import inspect

import torch
import transformers
from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto

VOCABULARY, WINDOW, ROPE_THRESHOLD = 128, 6, 10
KINDS = {
    "causal": (transformers.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "seq2seq": (transformers.AutoModelForSeq2SeqLM, modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
    "image-text": (transformers.AutoModelForImageTextToText, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
    "speech": (transformers.AutoModelForSpeechSeq2Seq, ["whisper"]),
    "masked": (transformers.AutoModelForMaskedLM, modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
}
_LAYERS, _MOST_PARAMETERS = 4, 80_000_000
_DEPTHS = """num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers
    num_encoder_layers depth"""
_NAMES_BY_VALUE = {
    VOCABULARY: """vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input
        entity_vocab_size encoder_hash_byte_group_vocab unpadded_vocab_size""",
    64: """hidden_size n_embd n_embed d_model dim emb_dim embedding_size embedding_dim word_embed_proj_dim
        attention_hidden_size lru_width true_hidden_size intra_bottleneck_size input_embedding_size
        output_embedding_size cross_attention_hidden_size d_latents pooler_hidden_size out_hidden_size
        hidden_size_global adapter_in_dim adapter_input_size audio_hidden_size""",
    48: """intermediate_size n_inner d_ff dff d_inner ffn_dim hidden_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp dim_ff
        expert_ffn_hidden_size feed_forward_size dense_intermediate_size moe_shared_expert_intermediate_size
        expert_intermediate_size prefix_dense_intermediate_size mlp_dim""",
    16: """head_dim d_kv d_head dim_head v_head_dim kv_lora_rank q_lora_rank o_lora_rank kv_channels attention_head_size
        hidden_size_per_layer_input linear_key_head_dim linear_value_head_dim global_head_dim qk_head_dim index_head_dim
        attention_head_dim swa_head_dim linear_head_dim mamba_d_head mamba_head_dim""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size ssm_state_size mamba_n_heads
        mamba_num_heads chunk_size mamba_chunk_size num_latents""",
    4: """num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads
        num_encoder_attention_heads num_decoder_attention_heads num_experts num_local_experts n_routed_experts
        moe_num_experts linear_num_key_heads linear_num_value_heads index_n_heads zero_expert_num linear_num_heads
        swa_num_attention_heads""",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts swa_num_key_value_heads",
    1: "n_group topk_group n_groups first_k_dense_replace mamba_n_groups eos_token_id",
    0: "pad_token_id num_kv_shared_layers",
    5: "floor_scale",
    0.2: "initializer_range init_std",
}
_SIZES = {name: value for value, names in _NAMES_BY_VALUE.items() for name in names.split()}
_SIZES |= dict.fromkeys(_DEPTHS.split(), _LAYERS)
_WINDOWS = "sliding_window attention_chunk_size window_size attention_window_size local_attention attention_window"
_WINDOWS += " local_radius index_topk keep_window_size sliding_window_size"

_BERT = {"model_type": "bert", "vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2}
_BERT |= {"num_attention_heads": 4, "intermediate_size": 48, "initializer_range": 0.2}
# What the rules above get wrong.
_SPECIAL = {
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8}},
    "encoder-decoder": {"encoder": _BERT, "decoder": {**_BERT, "is_decoder": True, "add_cross_attention": True}},
    "funnel": {"block_sizes": [1, 1]},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "hrm_text": {"num_hidden_layers": 2},  # each runs 8 times, and rounding grows with depth
    "mamba2": {"num_heads": 8},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "whisper": {"num_mel_bins": 8, "max_source_positions": 10},
    "xmod": {"default_language": "en_XX"},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "bamba": {"attn_layer_indices": [1, 3]},
    "falcon_h1": {"mamba_d_ssm": 128},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "zamba": {"layers_block_type": ["mamba", "hybrid"] * 2, "use_mamba_kernels": False},
    "zaya": {"num_experts_per_tok": 1},
    "esmc": {"num_key_value_heads": 4},
    "longcat_flash": {"head_dim": 8},
    "kolibri1_1": {"index_num_heads": 2},
    "xlstm": {"num_blocks": _LAYERS, "hidden_size": 128, "embedding_dim": 128},
    "prophetnet": {"ngram": 2},
    "dots1": {"n_shared_experts": 1},
    "lfm2": {"layer_types": ["conv", "conv", "full_attention", "conv"]},
    "llama4_text": {"no_rope_layers": [1, 1, 1, 0]},
}
# Settings of real checkpoints that take other branches than the default config does.
_OTHER = {
    "falcon": {"alibi": True, "multi_query": False},
    "gemma2": {"attn_logit_softcapping": None, "sliding_window": WINDOW},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_bigcode": {"multi_query": False},
    "t5": {"feed_forward_proj": "gated-gelu"},
    **dict.fromkeys(
        ["gemma3n_text", "gemma4_text", "gemma4_unified_text"], {"num_kv_shared_layers": 2, "sliding_window": WINDOW}
    ),
}


def _shrunk(config, variant, fills_gaps):
    """The keywords for a tiny version of `config`. `fills_gaps` also sets the sizes whose default is None."""
    given, accepted = config.to_dict(), inspect.signature(type(config).__init__).parameters
    depths = {given.get(name) for name in _DEPTHS.split() if isinstance(given.get(name), int)}
    tiny = {}
    for name, value in given.items():
        if isinstance(part := vars(config).get(name), transformers.PretrainedConfig):
            tiny[name] = {"model_type": part.model_type, **_shrunk(part, variant, fills_gaps)}
            tiny[name] |= copy.deepcopy(_SPECIAL.get(part.model_type, {}))
        elif name not in accepted:
            continue
        elif name in _SIZES and (isinstance(value, int | float) or (value is None and fills_gaps)):
            tiny[name] = _SIZES[name]
        elif name.endswith(("token_id", "token_index")) and isinstance(value, int) and value >= VOCABULARY:
            tiny[name] = 2 if name.startswith(("bos", "decoder")) else 3
        elif isinstance(value, list) and len(value) in depths and all(isinstance(one, str | int) for one in value):
            kinds = list(dict.fromkeys(value))
            tiny[name] = [_SIZES[name]] * _LAYERS if name in _SIZES else (kinds * _LAYERS)[:_LAYERS]
        elif variant == "window" and name in _WINDOWS.split() and (value or name == "sliding_window"):
            tiny[name] = WINDOW
    if "llama_4_scaling_beta" in (rope := given.get("rope_parameters") or {}):  # it scales queries by their position
        tiny["rope_parameters"] = {**rope, "original_max_position_embeddings": 5}
    if "qk_rope_head_dim" in tiny:
        tiny.pop("head_dim", None)
        tiny["num_key_value_heads"] = 4
    if variant == "window" and "use_sliding_window" in given:
        tiny.pop("layer_types", None)
        tiny.update(use_sliding_window=True, max_window_layers=2)
    if variant == "rope" and (name := next((key for key in ("rope_parameters", "rope_scaling") if key in given), None)):
        rope, dynamic = given[name] or {}, {"rope_type": "dynamic", "factor": 4.0}
        is_by_layer = any(isinstance(part, dict) for part in rope.values())
        tiny[name] = {key: {**(part or {}), **dynamic} for key, part in rope.items()} if is_by_layer else rope | dynamic
        tiny["max_position_embeddings"] = ROPE_THRESHOLD
    return tiny | (_OTHER.get(config.model_type, {}) if variant == "other" else {})


def candidates(kind, model_type, variant):
    """Ways to build the model, of which stock may run only some."""
    config_class, special = CONFIG_MAPPING[model_type], _SPECIAL.get(model_type, {})
    for fills_gaps in (False, True):

        def build(fills_gaps=fills_gaps):
            default = config_class(**copy.deepcopy(special)) if model_type == "encoder-decoder" else config_class()
            keywords = _shrunk(default, variant, fills_gaps)
            if variant != "plain" and keywords == _shrunk(default, "plain", fills_gaps):
                raise NotImplementedError("The architecture has no such setting.")
            if kind == "causal" and not default.is_encoder_decoder and hasattr(default, "is_decoder"):
                keywords["is_decoder"] = True
            if kind == "causal" and default.is_encoder_decoder:
                keywords.update(is_decoder=True, is_encoder_decoder=False)
            return _model(KINDS[kind][0], config_class(**keywords | copy.deepcopy(special)))

        yield build


def _model(auto, config):
    with torch.device("meta"):
        if (count := auto.from_config(copy.deepcopy(config)).num_parameters()) > _MOST_PARAMETERS:
            raise MemoryError(f"{count:,} parameters")
    torch.manual_seed(0)
    model = auto.from_config(config).float().eval()
    for parameter in model.parameters():
        # Some are left as they were allocated, and a matrix of zeros would hide a layer.
        if parameter.is_floating_point() and not (1e-6 < parameter.abs().amax() < 1e3 if parameter.numel() else True):
            torch.nn.init.normal_(parameter, std=0.1)
    return model
