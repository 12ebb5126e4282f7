"""The values of `format` that are enforced, as patterns. Each allows only what Python's own types can hold."""

_HEX = "[0-9a-fA-F]"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"  # two digits that make a multiple of 4, other than 00
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?([Zz]|[+-]{_CLOCK})"

_COUNT = "[0-9]{1,6}"
_DAYS = f"({_COUNT}Y)?({_COUNT}M)?{_COUNT}D|({_COUNT}Y)?{_COUNT}M|{_COUNT}Y"
_HOURS = f"T(({_COUNT}H)?({_COUNT}M)?{_COUNT}S|({_COUNT}H)?{_COUNT}M|{_COUNT}H)"

_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_LABEL = "[0-9A-Za-z]([-0-9A-Za-z]{0,61}[0-9A-Za-z])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_MAIL_WORD = "[-0-9A-Za-z!#$%&'*+/=?_`{|}~^]+"


def _groups(least: int, most: int) -> str:
    """Groups of an IPv6 address."""
    if not most:
        return ""
    some = f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{{max(least - 1, 0)},{most - 1}}}"
    return some if least else f"({some})?"


_SHORTENED = [f"{_groups(count, count)}::{_groups(0, 7 - count)}" for count in range(8)]
_IPV6 = f"({'|'.join([_groups(8, 8), *_SHORTENED, f'::[fF]{{4}}:{_IPV4}'])})"


def _uri_character(more: str) -> str:
    return f"([-0-9A-Za-z._~!$&'()*+,;={more}]|%{_HEX}{{2}})"


_PATH = f"(/{_uri_character(':@/')}*)?"
_QUERY = rf"(\?{_uri_character(':@/?')}*)?(#{_uri_character(':@/?')}*)?"
_AUTHORITY = rf"({_uri_character(':')}*@)?(\[{_IPV6}\]|{_uri_character('')}*)(:[0-9]*)?"
_URI = f"[A-Za-z][-+.0-9A-Za-z]*:(//{_AUTHORITY}{_PATH}|/?({_uri_character(':@')}+{_PATH})?){_QUERY}"

# A URL parser reads a last label that begins with a digit as an address, and one with xn-- as Punycode.
_DOMAIN = r"([0-9A-Za-z]+(-[0-9A-Za-z]+)*\.)*[A-Za-z][0-9A-Za-z]*(-[0-9A-Za-z]+)*"
_PORT = "([0-9]{1,4}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])"
URL_AFTER_SCHEME = rf"://({_uri_character(':')}+@)?({_DOMAIN}|{_IPV4}|\[{_IPV6}\])(:{_PORT})?{_PATH}{_QUERY}"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": f"P(({_DAYS})({_HOURS})?|{_HOURS}|{_COUNT}W)",
    "email": rf"{_MAIL_WORD}(\.{_MAIL_WORD})*@({_HOSTNAME}|\[{_IPV4}\])",
    "hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _URI,
    "uuid": _uuid(_HEX, _HEX),
    # These are pydantic's own.
    "ipvanyaddress": f"({_IPV4}|{_IPV6})",
    "base64": "([+/0-9A-Za-z]{4})*([+/0-9A-Za-z]{2}==|[+/0-9A-Za-z]{3}=)?",
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
}
