"""Tiny random models that read images, and inputs for them."""

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, VisionEncoderDecoderConfig, VisionEncoderDecoderModel

from tests.support.models import EOS, PAD, SETTINGS, VOCABULARY, left_padded, random_ids, tiny_model

IMAGE = 3
_VISION = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2)
_VISION.update(image_size=8, patch_size=4)
_IDS = dict(vocab_size=VOCABULARY, pad_token_id=PAD, eos_token_id=EOS, bos_token_id=2)


def _settings(family):
    text = tiny_model("llama").config.to_dict()
    sizes = {name: text[name] for name in ("hidden_size", "intermediate_size", "num_hidden_layers", "head_dim")}
    sizes |= dict(_IDS, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.3)
    if family == "llava":
        vision = dict(_VISION, model_type="clip_vision_model", initializer_factor=9.0)
        return dict(vision_config=vision, text_config=text, image_token_index=IMAGE)
    if family == "gemma3":
        sizes |= dict(layer_types=["sliding_attention", "full_attention"], sliding_window=12, tie_word_embeddings=False)
        return dict(vision_config=_VISION, text_config=sizes, image_token_index=IMAGE, mm_tokens_per_image=4)
    if family == "qwen3_vl":
        vision = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, patch_size=2, temporal_patch_size=1)
        vision |= dict(out_hidden_size=32, num_position_embeddings=16, deepstack_visual_indexes=[0])
        sizes["rope_parameters"] = dict(rope_type="default", rope_theta=100.0, mrope_section=[2, 1, 1])
        return dict(vision_config=vision, text_config=sizes, image_token_id=IMAGE, vision_start_token_id=9)
    return dict(vision_config=_VISION, text_config=text, image_token_id=IMAGE, scale_factor=1, pad_token_id=PAD)


def tiny_vision_model(family):
    """An image takes four tokens."""
    config = AutoConfig.for_model(family, **_settings(family))
    torch.manual_seed(0)
    return AutoModelForImageTextToText.from_config(config).eval()


def image_inputs(model, lengths):
    """Each row has one image, and then so many tokens of text."""
    inputs = left_padded([[9, *[IMAGE] * 4, *random_ids(length, length)] for length in lengths])
    rows, family, is_image = len(lengths), model.config.model_type, (inputs["input_ids"] == IMAGE).long()
    shape = {"qwen3_vl": (rows * 16, 12), "idefics3": (rows, 1, 3, 8, 8), "smolvlm": (rows, 1, 3, 8, 8)}
    inputs["pixel_values"] = 9 * torch.randn(shape.get(family, (rows, 3, 8, 8))).to(model.dtype)
    if family == "gemma3":
        inputs["token_type_ids"] = is_image
    if family == "qwen3_vl":
        inputs |= dict(mm_token_type_ids=is_image, image_grid_thw=torch.tensor([[1, 4, 4]] * rows))
    return inputs


def tiny_captioner(decoder):
    """Like TrOCR: a decoder of that type attends to a ViT."""
    sizes = SETTINGS["gpt2"] if decoder == "gpt2" else dict(SETTINGS["mbart"], encoder_layers=2)
    parts = (
        AutoConfig.for_model("vit", **_VISION, initializer_range=0.3),
        AutoConfig.for_model(decoder, **_IDS, **sizes),
    )
    config = VisionEncoderDecoderConfig.from_encoder_decoder_configs(*parts, decoder_start_token_id=2, pad_token_id=PAD)
    torch.manual_seed(0)
    return VisionEncoderDecoderModel(config).eval()
