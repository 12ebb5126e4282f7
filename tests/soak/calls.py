"""Many threads make random calls on two models. Some fail, some are cancelled, and some dawdle."""

import itertools
import random
import time
from collections import Counter

import hf_fastgen
from hf_fastgen.engine.engine import engine_of
from tests.support.forcing import small_products
from tests.support.models import inputs_for, tiny_model
from tests.support.threads import in_thread, shared
from tests.support.tokenizers import tokenizer_of

_POSITIONS = 64
_CHOICES = dict(
    repetition_penalty=[1.3],
    no_repeat_ngram_size=[2],
    stop_strings=[["ab", "e"]],
    bad_words=[["a", "the"]],
    regex=["[a-f ]{5,30}"],
    presence_penalty=[1.0],
    return_dict_in_generate=[True],
    speculate=[False],
)


class Planted(Exception):
    pass


def _case(models, tokenizer, seed):
    pick = random.Random(seed)
    model, speed = pick.choice(models)
    lengths = [pick.randint(1, 20) for _ in range(pick.choice([1, 1, 1, 1, 2]))]
    options = dict(inputs_for(model, lengths, seed), max_new_tokens=pick.randint(1, 40), tokenizer=tokenizer, **speed)
    options |= {name: pick.choice(values) for name, values in _CHOICES.items() if pick.random() < 0.15}
    return model, options | pick.choice([{}, {}, {}, dict(do_sample=True, seed=seed), dict(num_beams=2)])


def _sequences(output):
    return getattr(output, "sequences", output).tolist()


def _lone_runs(model, options):
    """Without a processor of the caller's, and with one. Beam search then breaks an exact tie in another way."""
    return [_sequences(model.generate(**options, logits_processor=own)) for own in (None, [lambda _, scores: scores])]


def _call(model, options, expected, pick):
    """What became of it."""
    way = pick.choice(["plain"] * 5 + ["raises", "dawdles", "overruns", "streamed", "cancelled"])
    steps, moment = itertools.count(), pick.randrange(10)

    def meddle(ids, scores):
        if next(steps) == moment:
            if way == "raises":
                raise Planted
            time.sleep(0.05)
        return scores

    if way == "overruns" and model.config.model_type == "gpt2":  # this fails within the shared pass
        speed = {name: options[name] for name in ("share_passes", "fast_matmul")}
        try:
            model.generate(**inputs_for(model, [_POSITIONS - 5]), max_new_tokens=9, min_new_tokens=9, **speed)
        except IndexError:
            return "failed"
        raise AssertionError("It ran past its positions.")
    if way in ("streamed", "cancelled") and "num_beams" not in options:
        stream = hf_fastgen.stream(model, **options)
        for count, _ in enumerate(stream):
            if way == "cancelled" and count == moment:
                stream.close()
                return "cancelled"
        output = stream.output
    else:
        try:
            output = model.generate(**options, logits_processor=[meddle] if way in ("raises", "dawdles") else None)
        except Planted:
            assert way == "raises"
            return "failed"
    assert _sequences(output) == expected[way in ("raises", "dawdles")], (way, options)
    return "equal"


def rounds(threads, cases, calls):
    """After each round of so many calls in each thread, yields what has become of all, and of the passes."""
    tokenizer = tokenizer_of("byte_level")
    in_lanes = tiny_model("llama", vocab_size=300).bfloat16()
    # In double precision, so that the rounding of joined rows decides no choice.
    in_rows = tiny_model("gpt2", vocab_size=300, n_positions=_POSITIONS).double()
    models = [(in_lanes, {}), (in_rows, dict(share_passes=True, fast_matmul=False))]
    with hf_fastgen.install(), small_products(), shared(0.005) as groups:
        known = [_case(models, tokenizer, seed) for seed in range(cases)]
        known = [(model, options, _lone_runs(model, options)) for model, options in known]

        def work(seed):
            pick = random.Random(seed)
            return Counter(_call(*pick.choice(known), pick) for _ in range(calls))

        outcomes, seeds = Counter(), itertools.count()
        while True:
            for future in [in_thread(lambda seed=seed: work(seed)) for seed in itertools.islice(seeds, threads)]:
                if isinstance(result := future.result(600), BaseException):
                    raise result
                outcomes += result
            assert not any(engine_of(model).members for model, _ in models)
            outcomes.update({"passes": len(groups), "steps in them": sum(groups)})
            groups.clear()
            yield outcomes
