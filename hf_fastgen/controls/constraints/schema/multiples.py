"""Lark terminals for the multiples of a number, in plain decimals."""

import math
from fractions import Fraction

from hf_fastgen.controls.constraints.schema.cases import Case
from hf_fastgen.controls.constraints.schema.numerals import DIGITS
from hf_fastgen.text.schema.document import SchemaError

_MOST_STATES = 10_000


def multiples_of(case: Case) -> tuple[str, dict[str, str]]:
    """A terminal for the multiples, whatever their form and bounds, and by name the terminals that it refers to.

    Each of those matches the last digits of a number, which have to leave a certain remainder.
    """
    facts = case.all("multiple")
    divisors = [Fraction(repr(fact.value)) for fact in facts] + ([Fraction(1)] if case.is_integer else [])
    numerators, denominators = zip(*(divisor.as_integer_ratio() for divisor in divisors), strict=True)
    step = Fraction(math.lcm(*numerators), math.gcd(*denominators))
    places = next(count for count in range(400) if (step * 10**count).denominator == 1)
    modulus = int(step * 10**places)
    widths = [DIGITS if bound is None else len(str(abs(int(bound)))) for bound in case.bounds]

    def name(digits: int, remainder: int) -> str:
        return f"M{modulus}_{places}_{digits}_{remainder}"

    starts = [(places + width, 0) for width in range(1, max(widths) + 1)]
    terminals = {name(0, 0): "/0*/" if places else r"/(?:\.0+)?/"}
    pending = list(starts)
    while pending:
        digits, remainder = pending.pop()
        if name(digits, remainder) in terminals:
            continue
        if len(terminals) > _MOST_STATES:
            raise SchemaError(facts[0].pointer, "this `multipleOf` cannot be enforced over so wide a range")
        unit, branches = 10 ** (digits - 1), []
        for digit in range(10):
            if (rest := (remainder - digit * unit) % modulus) < unit:
                branches.append(f'"{digit}" {name(digits - 1, rest)}')
                pending.append((digits - 1, rest))
        point = '"." ' if digits == places else ""
        may_end = digits <= places and not remainder
        terminals[name(digits, remainder)] = f"({point}({' | '.join(branches)})){'?' if may_end else ''}"
    return f'("-"? ({" | ".join(name(*start) for start in starts)}))', terminals
