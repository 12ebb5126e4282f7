import itertools
import random
import re

import pytest

from tests.constraints.matching import Language

pytestmark = pytest.mark.any_version
TEXTS = ["".join(letters) for size in range(6) for letters in itertools.product("abé", repeat=size)]
NAMES = ["root", "start", "Foo", "foo"]
ATOMS = {'"a"': {"a"}, '"ab"': {"ab"}, r'"\u00e9b"': {"éb"}, '""': {""}, "[^a]": {"b", "é"}, ".": {"a", "b", "é"}}
COUNTS = {"": [1], "?": [0, 1], "*": range(6), "+": range(1, 6), "{2}": [2], "{0,2}": range(3), "{2,}": range(2, 6)}


def joined(heads, tails):
    return {head + tail for head in heads for tail in tails if len(head + tail) < 6}


def derived(rules):
    """The short texts of the root, by applying the rules until they give no more."""
    texts, before = {name: set() for name in rules}, None
    while texts != before:
        before = {name: set(found) for name, found in texts.items()}
        for name, branches in rules.items():
            for branch in branches:
                heads = {""}
                for atom, count in branch:
                    powers = list(itertools.accumulate([(ATOMS | texts)[atom]] * 5, joined, initial={""}))
                    heads = joined(heads, set().union(*(powers[times] for times in COUNTS[count])))
                texts[name] |= heads
    return texts["root"]


@pytest.mark.slow
def test_a_random_grammar_has_the_texts_that_its_rules_derive():
    for seed in range(24):
        pick, rules = random.Random(seed), {}
        for place, name in enumerate(NAMES):
            atoms = [*ATOMS, *NAMES[place + 1 :] * 2]
            rules[name] = [
                [(pick.choice(atoms), pick.choice(["", "", *COUNTS])) for _ in range(pick.randint(1, 2))]
                for _ in range(2)
            ]
            if seed % 2 and pick.random() < 0.5:
                rules[name][1] = [('"a"', ""), (pick.choice(NAMES), ""), *rules[name][1][:1]]
        bodies = {name: " | ".join(" ".join(map("".join, one)) for one in rules[name]) for name in rules}
        grammar = "\n".join(f"{name} ::= {body}" for name, body in bodies.items())
        language = Language(grammar=grammar)
        assert {text for text in TEXTS if text in language} == derived(rules), grammar


@pytest.mark.parametrize("recursion", ["", ' | "(" root ")"'])
def test_the_syntax_is_that_of_llama_cpp(recursion):
    grammar = rf"""# A comment with ::= and "
    root ::= text "." | (  # another
        [\u0400-\u04FF\]-]{{ 1, 2 }} "\x23\"\U0001F600" a-1{{0}} |
    ){recursion}
    text ::= [^\n]+
    a-1 ::= "#"
    """
    language = Language(grammar=grammar)
    assert all(text in language for text in ["Hello there.", "a.b.", 'Я]#"😀', '-#"😀', ""])
    assert not any(text in language for text in ["Hello", "\n.", 'ЯЯЯ#"😀', '-#"😀#'])


def test_an_error_names_its_place():
    for grammar, message in [
        ('a ::= "a"', "'root' is not defined"),
        ("root ::= b", "'b' is not defined"),
        ('root ::= ("a"', "not closed"),
        ('root ::= b\nb ::= "\\q"', "line 2, \\q is no escape"),
        ("root ::= * b", "line 1, * is out of place"),
    ]:
        with pytest.raises(ValueError, match=f"`grammar`.*{re.escape(message)}"):
            Language(grammar=grammar)
