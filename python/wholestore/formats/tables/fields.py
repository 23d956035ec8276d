"""What one field of a table's first rows looks like. `cells` converts whole columns."""

import re

NUMBER = r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d{1,4})?"
MISSING = ("", "nan", "na", "n/a", "null", "none", "#n/a", "<na>", "\\n", "?")
TRUTHS = ("false", "true")

_NUMBER = re.compile(NUMBER, re.ASCII)
_CODE = re.compile(r"[-+]?0\d+|\+\d+|\d+[eE]\d+|\d{19,}", re.ASCII)


def filled(fields: list[str]) -> int:
    """How many there are without the empty ones at the end."""
    return max((index + 1 for index, field in enumerate(fields) if field), default=0)


def is_number(field: str) -> bool:
    return bool(_NUMBER.fullmatch(field))


def is_fraction(field: str) -> bool:
    return is_number(field) and not float(field.replace(",", ".")).is_integer()


def is_truth(field: str) -> bool:
    return field.lower() in TRUTHS


def is_missing(field: str) -> bool:
    return field.lower() in MISSING


def is_word(field: str) -> bool:
    return not (is_number(field) or is_missing(field) or field == "-")


def is_code(field: str) -> bool:
    """Digits that an int64 would respell or could not hold, such as 007, +49 or 12E3."""
    fits = len(field) == 19 and field.isdecimal() and 10**18 <= int(field) < 2**63
    return bool(_CODE.fullmatch(field)) and not fits


def shown(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:57]}...")
