"""What the name of a column says."""

import re
from collections.abc import Sequence

from wholestore.errors import InvalidValueError
from wholestore.formats.tables.table import ColumnRef, TableHead

_DIRECTED = [
    ({"src", "source", "from", "start"}, {"dst", "dest", "destination", "target", "to", "end"}),
    *(({a}, {b}) for a, b in (("row", "col"), ("head", "tail"), ("subject", "object"), ("u", "v"))),
]
_ROLES_OF_ONE_KIND = [
    set(roles.split())
    for roles in (
        "sender receiver recipient",
        "user person member friend follower followee followed following contact",
        "parent child",
        "winner loser",
        "home away",
        "left right",
        "first second",
        "origin destination dest",
        "employee manager boss",
        "von nach quelle ziel",
    )
]
_NUMBERED = [({f"{stem}1"}, {f"{stem}2"}) for stem in ("", "id", "node", "nodeid", "vertex")]
_ROW_NUMBERS = re.compile(r"|index|unnamed0|indexlevel\d")
_NODE_ID = re.compile(r"(node|vertex|user|paper|item)?(n?id|idx)?")
_ID_WORDS = ("id", "ids", "idx", "index", "key", "identifier", "uid", "uuid")
_LABELS = ("label", "class", "y")
_LABEL_WORDS = {*_LABELS, "labels", "classes", "target", "category"}


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def stem(name: str) -> str:
    """Without a last word such as id, or a type as in user_id:token."""
    return re.sub(r"(node|n)?(id|idx)?$", "", plain(re.sub(r"(?<=\w):\w+$", "", name)), count=1)


def numbers_rows(name: str) -> bool:
    return bool(_ROW_NUMBERS.fullmatch(plain(name)))


def is_node_id(name: str) -> bool:
    return bool(plain(name) and _NODE_ID.fullmatch(plain(name)))


def may_be_id(name: str) -> bool:
    """As account_id or customerKey do, but also class_id and paid. The values must tell."""
    return plain(name).endswith(_ID_WORDS) and not may_be_label(name)


def ends_in_id(name: str) -> bool:
    return any(word in _ID_WORDS for word in words(re.sub(r"(?<=\w):\w+$", "", name))[-1:])


def label_column(names: Sequence[str]) -> int | None:
    lowered = [name.lower() for name in names]
    return next((lowered.index(name) for name in _LABELS if name in lowered), None)


def is_label(name: str) -> bool:
    return name.lower() in _LABELS


def may_be_label(name: str) -> bool:
    found = [word for word in words(name) if word not in ("id", "idx", "index", "name")]
    return bool(found) and found[-1] in _LABEL_WORDS


def names_a_class(name: str) -> bool:
    """As genre_id does, and unlike label or y, which may stand for a number too."""
    return bool({"class", "classes", "category", "id", "code", "type"} & set(words(name)[-1:]))


def is_split(name: str) -> bool:
    return words(name)[-1:] in (["split"], ["set"], ["subset"], ["partition"], ["fold"])


def names_a_role(row: Sequence[str]) -> bool:
    """Whether these are surely the names of columns."""
    one = any(is_node_id(name) or is_label(name) for name in row)
    return one or bool(directed_ends(row) or user_and_item(row))


def of_one_kind(first: str, second: str) -> bool:
    """Whether the ends with these names are surely nodes of the same kind."""
    stems = [stem(first), stem(second)]
    alike = min(map(len, stems)) <= 1 or stems[0][:3] == stems[1][:3]
    shared = set(words(first)) & set(words(second)) - set(_ID_WORDS)
    known = any(set(stems) <= set(map(stem, roles)) for roles in _ROLES_OF_ONE_KIND)
    return alike or bool(shared) or known


def directed_ends(names: Sequence[str]) -> tuple[int, int] | None:
    """The columns whose names say that they are the source and the target."""
    return _find_pair(names, _DIRECTED)


def user_and_item(names: Sequence[str]) -> tuple[int, int] | None:
    return _find_pair(names, [({"user", "customer"}, {"item", "product", "movie", "article"})])


def numbered_ends(names: Sequence[str]) -> tuple[int, int] | None:
    """Those called node1 and node2, or the first two if they differ only in such a mark."""
    first = int(len(names) > 2 and numbers_rows(names[0]))
    pair = "/".join(name.lower() for name in names[first : first + 2])
    alike = re.fullmatch(r"(.*\D)1(\D*)/(?:\1)2\2", pair)
    lettered = re.fullmatch(r"(.+[\W_])a/\1b", pair)
    return _find_pair(names, _NUMBERED) or ((first, first + 1) if alike or lettered else None)


def find_column(column: ColumnRef, table: TableHead) -> int:
    names, width = table.names, table.width
    if isinstance(column, int):
        if not -width <= column < width:
            raise InvalidValueError(f"it has no column {column}; its {width} columns count from 0")
        return column % width
    if names is None:
        if not width:
            raise InvalidValueError("it holds no row")
        raise InvalidValueError(f"it has no header to find {column!r} in; give a position, from 0")
    found = [index for index, name in enumerate(names) if name == column] or [
        index for index, name in enumerate(names) if plain(name) == plain(column)
    ]
    if len(found) != 1:
        raise InvalidValueError(f"{column!r} must name one of the columns {list(names)}")
    return found[0]


def has_column(column: ColumnRef, table: TableHead) -> bool:
    if isinstance(column, int):
        return -table.width <= column < table.width
    return any(plain(name) == plain(column) for name in table.names or ())


def _find_pair(
    names: Sequence[str], pairs: Sequence[tuple[set[str], set[str]]]
) -> tuple[int, int] | None:
    spellings = [{stem(name), plain(name)} for name in names]
    for pair in pairs:
        sources, targets = ([i for i, s in enumerate(spellings) if s & side] for side in pair)
        if len(sources) == len(targets) == 1:
            return sources[0], targets[0]
    return None
