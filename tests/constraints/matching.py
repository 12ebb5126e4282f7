"""Ways to see what a constraint lets through."""

import functools

import numpy as np
import torch

from hf_fastgen.controls.constraints.grammar.source import matcher_of, source_of, vocabulary_of
from hf_fastgen.text.token_text import TokenText
from tests.support.tokenizers import tokenizer_of

TEMPLATE = (
    "{% for message in messages %}[{{ message.role }}] {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)


@functools.cache
def _bytes():
    """A tokenizer, and its token for each byte."""
    tokenizer = tokenizer_of("byte_level")
    texts = TokenText(tokenizer).of_all_tokens()
    return tokenizer, np.array([texts.index(bytes([byte])) for byte in range(256)])


class Language:
    """The texts of one grammar, byte by byte."""

    def __init__(self, **option):
        ((name, value),) = option.items()
        self._start = matcher_of(name, source_of(name, value), _bytes()[0])

    def __contains__(self, text):
        matcher, tokens = self._start.deep_copy(), _bytes()[1][list(text.encode())].tolist()
        taken = matcher.try_consume_tokens(tokens)
        assert not matcher.is_error(), matcher.get_error()
        return taken == len(tokens) and matcher.is_accepting()

    def sample(self, pick, most_bytes=400):
        """A random text, or None if it grows too long. A dead end fails."""
        matcher, text, tokens = self._start.deep_copy(), b"", _bytes()[1]
        while len(text) < most_bytes:
            allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[tokens].nonzero()[0].tolist()
            assert not matcher.is_error(), (text, matcher.get_error())
            if matcher.is_accepting() and (not allowed or pick.random() < 0.1):
                return text.decode()
            favourites = [byte for byte in allowed if byte in pick.choice([b'"]}', b"09ab\\,", b"", b""])]
            text += bytes([pick.choice(favourites or allowed)])
            matcher.consume_token(int(tokens[text[-1]]))
        return None


class Wants:
    """Gives each row's next token of a text a large bonus, and then EOS. It cannot lift a ban."""

    def __init__(self, tokenizer, text, eos=None):
        spelled = vocabulary_of(tokenizer).greedy_tokenize(text) if isinstance(text, str) else text
        self._tokens, self._start = [*spelled, tokenizer.eos_token_id if eos is None else eos], None

    def __call__(self, input_ids, scores):
        self._start = self._start or input_ids.shape[1]
        token = self._tokens[min(input_ids.shape[1] - self._start, len(self._tokens) - 1)]
        return scores + 1000 * (torch.arange(scores.shape[1], device=scores.device) == token)
