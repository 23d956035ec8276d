"""A column of text or Parquet as ids, numbers or words. Every reader converts with these."""

import re
import uuid
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wholestore.checks import MAX_TEXT_ID_BYTES
from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.formats.tables import fields
from wholestore.formats.tables.table import as_integers

_WHOLE = r"[+-]?\d+([.,]0*)?"
_UNCHANGED = r"(0|-?[1-9]\d*)([.,]0*)?|-?\d(\.\d+)?[eE]\+\d+"  # which int64 does not respell
_GROUPED = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"
# Where a second mark shows that these are no decimal marks.
_THOUSANDS = {
    r"[+-]?[1-9]\d{0,2}((,\d{3})+\.\d+|(,\d{3}){2,})": ",",
    r"[+-]?[1-9]\d{0,2}((\.\d{3})+,\d+|(\.\d{3}){2,})": r"\.",
    "[+-]?[1-9]\\d{0,2}([ \xa0\u202f']\\d{3})+([.,]\\d+)?": "[ \xa0\u202f']",
}
_ROUNDED = r"\d[.,]\d{3,}[eE]\+\d\d"  # as a spreadsheet shows a long id, if it has too few digits


@dataclass(frozen=True)
class Cells:
    values: pa.Array  # strings from text; from Parquet, of the column's own type
    where: Callable[[int], str]  # one row's line or number, for a message
    from_text: bool = False
    three_decimals: bool = False  # whether the file writes 7 as 7.000

    def __len__(self) -> int:
        return len(self.values)

    @property
    def are_numeric(self) -> bool:
        return bool(pa.types.is_integer(self.values.type) or pa.types.is_floating(self.values.type))

    def take(self, rows: np.ndarray) -> "Cells":
        def where(row: int) -> str:
            return self.where(int(rows[row]))

        return Cells(self.values.take(rows), where, self.from_text, self.three_decimals)

    def refuse(self, bad: np.ndarray, cause: Callable[[str], str]) -> None:
        """Raises for the first of these rows. `cause` is given its text."""
        if bad.any():
            row = int(bad.argmax())
            (text,) = texts(self.take(np.array([row])).words())
            raise InvalidValueError(f"{self.where(row)}: {cause(text)}")

    def words(self) -> pa.Array:
        """Strings, which are empty for a null or NaN."""
        values, kind = self.values, self.values.type
        if pa.types.is_nested(kind):
            raise InvalidTypeError(f"a column holds {kind}, not single values")
        if getattr(kind, "extension_name", "") == "arrow.uuid":
            held = values.storage.to_pylist()
            return pa.array([str(uuid.UUID(bytes=v)) if v else "" for v in held], pa.string())
        if "binary" in str(kind):
            return values.cast(pa.binary()).fill_null(b"").view(pa.string())
        if pa.types.is_floating(kind):
            integers, whole = self.whole()
            words = pa.array(as_array(values), from_pandas=True).cast(pa.string())
            return pc.if_else(whole, pa.array(integers).cast(pa.string()), words).fill_null("")
        return values.cast(pa.string()).fill_null("")

    def missing(self, marks: Collection[str] | None = None) -> np.ndarray:
        """By default the usual marks in any case, such as NA. An empty cell always is."""
        if marks is None and self.are_numeric:
            return as_array(self.values.is_null(nan_is_null=True))
        if marks is None:
            return as_array(pc.is_in(pc.ascii_lower(self.words()), pa.array(fields.MISSING)))
        return as_array(pc.is_in(self.words(), pa.array(["", *marks])))

    def whole(self, as_names: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Each as int64, and whether it is exactly that. As a name, 007 or +7 is no integer."""
        if self.are_numeric:
            given = as_array(self.values.fill_null(0))
            limit = 2 ** (np.finfo(given.dtype).nmant + 1) if given.dtype.kind == "f" else 2**63
            whole = (given == given.round()) & as_array(self.values.is_valid())
            whole &= True if given.dtype.kind == "i" else abs(given) < limit
            return np.where(whole, given, 0).astype(np.int64), whole
        words = self.words()
        if (integers := _plain_integers(words, as_names)) is not None:
            return integers, np.ones(len(words), bool)
        exact = self.three_decimals or pa.types.is_decimal(self.values.type)
        return _whole(words, as_names, exact)

    def integers(self, as_names: bool = False, advice: str = "") -> np.ndarray:
        """`advice` follows the refusal of one."""
        if self.values.null_count:
            place = self.where(self.values.is_null().index(True).as_py())
            raise InvalidValueError(f"there is a null in {place}, in place of an id")
        if self.are_numeric:
            return as_integers(as_array(self.values), self.where)
        integers, whole = self.whole(as_names)
        self.refuse(~whole, lambda text: _why_no_integer(text) + advice * bool(text))
        return integers

    def names(self) -> np.ndarray:
        """Ids as bytes of UTF-8, padded to one length."""
        words = self.words()
        lengths = as_array(pc.binary_length(words))
        limit = f"bytes, over {MAX_TEXT_ID_BYTES}"
        self.refuse(lengths > MAX_TEXT_ID_BYTES, lambda t: f"a name has {len(t.encode())} {limit}")
        self.refuse(as_array(pc.ends_with(words, "\0")), lambda _: "an id ends in a zero byte")
        if self.from_text:
            broken = as_array(pc.match_substring(words, "\n"))
            self.refuse(broken, lambda t: f"{fields.shown(t)} has a line break, or an open quote")
        elif pa.types.is_floating(self.values.type):  # where two large ids may have become one
            given = as_array(self.values)
            as_integers(np.nan_to_num(given).round(), self.where)
        width = int(lengths.max(initial=1))
        padded = pc.ascii_rpad(words, width, "\0").buffers()[2]
        return np.frombuffer(padded or b"", f"S{width}", len(words))

    def refuse_rounded_ids(self) -> None:
        """Two ids may have become the same one."""
        self.refuse(matches(self.words(), _ROUNDED) & ~self.whole()[1], _why_no_integer)

    def refuse_unclear_marks(self, measures: np.ndarray) -> None:
        """Among numbers, 1,250 is one too, but `measures` cannot tell which."""
        unclear = np.isnan(measures)
        if unclear.any() and not (self.are_numeric or unclear.all()):
            self.refuse(unclear & matches(self.words(), _GROUPED), _why_no_number)

    def measures(self) -> np.ndarray:
        """As float64, with 1 and 0 for true and false, and NaN for whatever is no number."""
        if self.are_numeric or pa.types.is_boolean(self.values.type):
            return as_array(self.values.cast(pa.float64(), safe=False))
        words = self.words()
        with suppress(pa.ArrowInvalid):
            return as_array(words.cast(pa.float64()))
        words = pc.ascii_lower(pc.replace_substring(words, "\N{MINUS SIGN}", "-"))
        for pattern, mark in _THOUSANDS.items():
            if (grouped := matches(words, pattern)).any():
                words = pc.if_else(grouped, pc.replace_substring_regex(words, mark, ""), words)
        valid = matches(words, rf"{fields.NUMBER}|[+-]?inf(inity)?")
        if pc.match_substring(words.filter(valid), ",").true_count:
            valid &= ~matches(words, _GROUPED)
        points = pc.replace_substring(pc.ascii_ltrim(words, "+"), ",", ".")
        numbers = as_array(pc.if_else(valid, points, "nan").cast(pa.float64()))
        truths = as_array(pc.index_in(words, pa.array(fields.TRUTHS)).cast(pa.float64()))
        return np.where(valid, numbers, truths)

    def numbers(self) -> np.ndarray:
        """As float64, with NaN for a missing value."""
        numbers = self.measures()
        if (gaps := np.isnan(numbers)).any():
            self.refuse(gaps & ~self.missing() & ~matches(self.words(), "-"), _why_no_number)
        return numbers


def as_array(values: pa.Array) -> np.ndarray:
    return np.asarray(values.to_numpy(zero_copy_only=False))


def joined(pieces: list[pa.Array]) -> pa.Array:
    """Parts of one table may differ in a column's type, as integers do beside a part with gaps."""
    if len({piece.type for piece in pieces}) > 1:
        pieces = [Cells(piece, str).words() for piece in pieces]
    return pa.concat_arrays(pieces)


def matches(words: pa.Array, pattern: str) -> np.ndarray:
    return as_array(pc.match_substring_regex(words, f"^({pattern})$"))


def texts(words: pa.Array) -> list[str]:
    return [word.decode(errors="surrogateescape") for word in words.view(pa.binary()).to_pylist()]


def distinct(words: pa.Array) -> tuple[list[str], np.ndarray]:
    """The different words, and each row's place among them."""
    coded = words.dictionary_encode()
    return texts(coded.dictionary), as_array(coded.indices)


def doubtful_mark(words: Collection[str]) -> str | None:
    """A usual mark for a missing value that is as likely one of these names."""
    names = [word for word in words if not fields.is_missing(word)]
    if names and all(name.isalpha() and name.isupper() for name in names) and "NA" in words:
        return "NA"
    none = sorted(word for word in words if word.lower() == "none")
    return none[0] if none and names and not any(re.search(r"\d", n) for n in names) else None


def _plain_integers(words: pa.Array, as_names: bool) -> np.ndarray | None:
    """The quick way, if all are like 7 or -7, or all like 7.0."""
    if len(words) and words[0].as_buffer().to_pybytes().endswith(b".0"):
        ends = pc.ends_with(words, ".0")
        words = words if ends.false_count else pc.utf8_slice_codeunits(words, 0, -2)
    unsigned = pc.ascii_ltrim(words, "-") if pc.ascii_is_decimal(words).false_count else words
    if unsigned is not words and pc.ascii_is_decimal(unsigned).false_count:
        return None
    if as_names and pc.not_equal(words.filter(pc.starts_with(unsigned, "0")), "0").true_count:
        return None
    with suppress(pa.ArrowInvalid):
        return as_array(words.cast(pa.int64()))
    return None


def _whole(words: pa.Array, as_names: bool, three_decimals: bool) -> tuple[np.ndarray, np.ndarray]:
    allowed = matches(words, _UNCHANGED if as_names else fields.NUMBER)
    allowed &= three_decimals | ~matches(words, _GROUPED)
    digits = pc.replace_substring_regex(words, r"^\+|[.,]0*$", "")
    plain = allowed & matches(words, _WHOLE)
    short = plain & (as_array(pc.binary_length(digits)) < 19)
    integers = as_array(pc.if_else(short, digits, "0").cast(pa.int64())).copy()

    numbers = Cells(pc.if_else(allowed & ~plain, words, "nan"), str).measures()
    exact = (abs(numbers) < 2**53) & (numbers == numbers.round())
    if exact.any():
        shown = as_array(pc.binary_length(pc.replace_substring_regex(words, r"\D|[eE].*", "")))
        exact &= (shown <= 3) | (abs(numbers) < 10.0 ** np.minimum(shown, 20))
        integers[exact] = numbers[exact]
    long: Any = np.flatnonzero(plain & ~short)
    for row, text in zip(long, digits.take(long).to_pylist(), strict=True):
        if len(text) < 40 and -(2**63) <= int(text) < 2**63:
            integers[row], exact[row] = int(text), True
    return integers, short | exact


def _why_no_integer(text: str) -> str:
    if not text:
        return "an id is empty"
    causes = {
        _GROUPED: "may be a fraction or have a thousands separator; write plain integers",
        _ROUNDED: "has lost its last digits; save the ids in full",
        r"-0|-?0\d+": "has leading zeros, unlike the ids before it",
        r"\+\d+": "has a plus sign, unlike the ids before it",
        _WHOLE: "does not fit in 64 bits",
    }
    found = (cause for pattern, cause in causes.items() if re.fullmatch(pattern, text, re.ASCII))
    return f"{fields.shown(text)} {next(found, 'is not an integer')}"


def _why_no_number(text: str) -> str:
    if re.fullmatch(_GROUPED, text):
        return f"the mark in {text!r} may be for decimals or thousands; write only decimal points"
    return f"{fields.shown(text)} is not a number"
