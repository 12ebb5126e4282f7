import torch

from tests.support.models import EOS, tiny_model


def reciting(tokenizer, prompt, continuations, device="cpu"):
    """Options under which a model continues `prompt` with each of `continuations`, then EOS. Each is text or ids."""
    prompt, *texts = (tokenizer.encode(text) if isinstance(text, str) else text for text in (prompt, *continuations))
    scripts, ids = [[*text, EOS] for text in texts], torch.tensor([prompt] * len(texts), device=device)

    def recite(input_ids, scores):
        step = input_ids.shape[1] - ids.shape[1]
        tokens = torch.tensor([script[min(step, len(script) - 1)] for script in scripts], device=device)
        return torch.full_like(scores, -torch.inf).scatter(1, tokens[:, None], 0)

    options = dict(input_ids=ids, tokenizer=tokenizer, logits_processor=[recite], max_new_tokens=60)
    return {**options, "return_dict_in_generate": True}


def scripted(tokenizer, prompt, continuations, device="cpu"):
    """A model, and those options."""
    return tiny_model("gpt2", device, vocab_size=len(tokenizer) + 2), reciting(tokenizer, prompt, continuations, device)
