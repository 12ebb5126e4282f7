"""A fuzz of assistants and of drafts from grammars: a call gives the tokens that it gives with `speculate=False`."""

import contextlib
import functools
import random
import warnings
from unittest import mock

import hf_fastgen
from hf_fastgen.controls.sampling.faults import DecodingError
from hf_fastgen.engine.drafts.assistant_runner import AssistantRunner
from hf_fastgen.engine.drafts.constrained import ConstrainedProposer
from hf_fastgen.utils import device
from tests.fuzz.cases import VOCABULARY, case, model_of
from tests.fuzz.controls import more_options
from tests.support.assistants import free_assistants, noisy_copy, priced_at
from tests.support.compare import assert_close, fast, paths
from tests.support.forcing import cheap_passes, early_recordings
from tests.support.spies import calls_to
from tests.support.tokenizers import tokenizer_of

_TOKENIZER = tokenizer_of("byte_level")
_FIXED = [{"regex": r"(the cat \d|é世界 stop, )+"}, {"grammar": 'start: "ab" <[3]> " "? "banana" /[a-z]*/'}, {}, {}]
_STRANGERS = [("gpt2", (("n_positions", 40),)), ("mistral", (("sliding_window", 6),)), ("bloom", ())]
_twin = functools.cache(noisy_copy)


def _call(seed, pick):
    model, options, new = case(seed)
    options = {name: value for name, value in (options | new).items() if name != "cache_implementation"}
    options |= {"num_beams": 1, "max_new_tokens": pick.choice([5, 20, 40]), "tokenizer": _TOKENIZER}
    options |= {"seed": seed} if options["do_sample"] else {"num_return_sequences": 1}
    options |= {"eos_token_id": options["eos_token_id"][:2], "return_dict_in_generate": True, "output_logprobs": "raw"}
    rows = len(options["attention_mask"])
    if pick.random() < 0.3:
        forms = [pick.choice(_FIXED) for _ in range(rows)]
        return model, options | {"per_row": [{**form, "max_new_tokens": pick.randint(1, 30)} for form in forms]}
    return model, options | (pick.choice(_FIXED) or more_options(pick))


def compare(seed):
    """Returns whether an assistant or a constraint was asked for a draft."""
    pick = random.Random(-seed)
    model, options = _call(seed, pick)
    if model.config.vocab_size != VOCABULARY:
        return False
    assistant = pick.choice([_twin(model, 0), _twin(model, 0.05), model_of(*pick.choice(_STRANGERS)), None])
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(mock.patch.object(device, "HOST_TYPES", pick.choice([{"cpu"}, {"cpu"}, set()])))
        try:
            expected = fast(model, **options, speculate=False)
        except (DecodingError, ValueError):  # bans leave no token, or options conflict
            return False
        stack.enter_context(pick.choice([free_assistants(), free_assistants(0.1), priced_at(0.01)]))
        for forcing in (cheap_passes, early_recordings):
            if pick.random() < 0.3:
                stack.enter_context(forcing())
        speed = {"prefix_cache": "1MB"} if pick.random() < 0.3 else {}
        with contextlib.suppress(ValueError):  # for an assistant that is left to stock
            paths(model, **options, assistant_model=assistant)
            options["assistant_model"] = assistant
        starts = stack.enter_context(calls_to(AssistantRunner, "start"))
        proposals = stack.enter_context(calls_to(ConstrainedProposer, "propose"))
        with hf_fastgen.install(**speed):
            output = fast(model, **options)
    assert output.sequences.tolist() == expected.sequences.tolist()
    assert_close(output.logprobs, expected.logprobs)
    return bool(starts or proposals)
