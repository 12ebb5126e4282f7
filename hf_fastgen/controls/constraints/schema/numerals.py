"""Lark terminals for the JSON numbers between two bounds."""

import math
import sys
from decimal import Decimal

from hf_fastgen.controls.constraints.schema.characters import either

DIGITS = 24  # on each side of the point, unless a bound has more
_TAIL = r"(?:\.[0-9]+)?"
# At most 15 digits, so that no double rounds one to an integer.
_FRACTION = either(rf"(?:0|[1-9][0-9]{{0,{size - 1}}})\.[0-9]{{0,{14 - size}}}[1-9]" for size in range(1, 15))
_LOOSE_EXPONENT = r"[eE](?:-[0-9]{1,3}|\+?(?:[01]?[0-9]{1,2}|2[0-7][0-9]))"  # after any digits, it stays finite
Number = int | float


def _greater(digits: str, has_fixed_width: bool) -> list[str]:
    """The runs of digits that are greater at the first place where they differ."""
    parts = []
    for place, digit in enumerate(digits):
        rest = f"[0-9]{{{len(digits) - place - 1}}}" if has_fixed_width else "[0-9]*"
        if digit != "9":
            parts.append(f"{digits[:place]}[{int(digit) + 1}-9]{rest}")
    return parts


def _above(whole: str) -> str:
    return either([f"[1-9][0-9]{{{len(whole)},}}", *_greater(whole, True)])


def _plain_from(bound: Decimal, is_strict: bool) -> str:
    """Numbers without sign or exponent that reach `bound`."""
    whole, _, fraction = f"{bound:f}".partition(".")
    if len(fraction := fraction.rstrip("0")) > DIGITS:  # no number that we allow lies in between
        fraction, is_strict = fraction[:DIGITS].rstrip("0"), True
    if not (fraction or is_strict):
        return either([_above(whole), whole]) + _TAIL
    rest = f"{fraction}0*[1-9][0-9]*" if is_strict else f"{fraction}[0-9]*"
    return either([_above(whole) + _TAIL, rf"{whole}\.{either([*_greater(fraction, False), rest])}"])


def _scientific_from(bound: Decimal, is_strict: bool) -> str:
    """Numbers with an exponent and one digit before the point, not 0, that reach `bound`."""
    if not bound:
        return ".*"
    exponent, size = bound.adjusted(), abs(bound.adjusted())
    mantissa = Decimal((0, bound.as_tuple().digits, 1 - len(bound.as_tuple().digits)))
    if exponent >= 0:
        same = rf"\+?0*{size}" if exponent else "[-+]?0+"
        larger = rf"\+?0*{_above(str(size))}"
    else:
        same, larger = f"-0*{size}", rf"\+?[0-9]+|-0*{either(map(str, range(size)))}"
    return either([f"[0-9.]+[eE](?:{larger})", f"{_plain_from(mantissa, is_strict)}[eE]{same}"])


def _unsigned(low: Decimal, high: Decimal | None, is_integer: bool | None) -> str:
    width = max(DIGITS, low.adjusted() + 2, 0 if high is None else high.adjusted() + 1)
    whole, fraction = f"(?:0|[1-9][0-9]{{0,{width - 1}}})", rf"(?:\.[0-9]{{1,{DIGITS}}})?"
    mantissa = f"[1-9]{fraction}"
    if is_integer is None:
        forms = [(whole + fraction, _plain_from), (f"{mantissa}[eE][-+]?[0-9]{{1,3}}", _scientific_from)]
        high = Decimal(repr(sys.float_info.max)) if high is None else high
    elif is_integer:
        forms = [(whole, _plain_from)]
    else:
        forms = [(_FRACTION, _plain_from), (f"{mantissa}[eE]-(?:0?[2-9]|[12]?[1-9][0-9]|[12]0[0-9])", _scientific_from)]
    terms = []
    for form, reaching in forms:
        parts = [f"/{form}/", f"/{reaching(low, False)}/"] if low else [f"/{form}/"]
        if high is not None and (reaching is _scientific_from or high.adjusted() < width):
            parts.append(f"~/{reaching(high, True)}/")
        terms.append(f"({' & '.join(parts)})")
    return f"({' | '.join(terms)})"


def inclusive(bound: Number, is_strict: bool, direction: int, is_integer: bool | None) -> Number:
    """The first value that a bound allows, going up (1) or down (-1). A strict one moves by a whole double."""
    if is_integer:
        nearest = math.ceil(bound) if direction > 0 else math.floor(bound)
        return nearest + direction * (is_strict and nearest == bound)
    return math.nextafter(bound, direction * math.inf) if is_strict else bound


def between(low: Number | None, high: Number | None, is_integer: bool | None) -> str:
    """Both bounds are allowed, and `low` is not above `high`. `is_integer` is None for any number."""
    least, most = (None if bound is None else Decimal(repr(bound)) for bound in (low, high))
    zero, terms = Decimal(0), []
    if most is None or most >= 0:
        terms.append(_unsigned(max(zero, least or zero), None if most is None else most.copy_abs(), is_integer))
    if least is None or least < 0:
        nearest = min(zero, most or zero).copy_abs()
        terms.append(f'"-" {_unsigned(nearest, None if least is None else least.copy_abs(), is_integer)}')
    if low is None and high is None and is_integer is None:  # without bounds, 12e3 is as good as 1.2e4
        terms.append(rf"/-?(?:0|[1-9][0-9]{{0,{DIGITS - 1}}})(?:\.[0-9]{{1,{DIGITS}}})?{_LOOSE_EXPONENT}/")
    return " | ".join(terms)
