import torch

from tests.support.models import EOS, tiny_model


def scripted(tokenizer, prompt, continuations, device="cpu"):
    """A model, and options under which it continues `prompt` with each of the texts or token lists, then EOS."""
    scripts = [[*(tokenizer.encode(text) if isinstance(text, str) else text), EOS] for text in continuations]
    ids = torch.tensor([tokenizer.encode(prompt)] * len(scripts), device=device)

    def recite(input_ids, scores):
        step = input_ids.shape[1] - ids.shape[1]
        tokens = torch.tensor([script[min(step, len(script) - 1)] for script in scripts], device=device)
        return torch.full_like(scores, -torch.inf).scatter(1, tokens[:, None], 0)

    options = dict(input_ids=ids, tokenizer=tokenizer, logits_processor=[recite], max_new_tokens=60)
    return tiny_model("gpt2", device, vocab_size=len(tokenizer) + 2), {**options, "return_dict_in_generate": True}
