"""Which columns are a node's id, its features, its label and its split."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from wholestore.errors import InvalidValueError
from wholestore.formats.roles import column_names
from wholestore.formats.roles.node_ids import find_id, looks_like_ids
from wholestore.formats.tables.fields import is_missing, is_truth, is_word
from wholestore.formats.tables.table import ColumnRef, FileTable, TextOptions

NO_ID = "none"
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), 0),
    **dict.fromkeys(("val", "valid", "validation", "dev"), 1),
    **dict.fromkeys(("test", "testing"), 2),
}


@dataclass(frozen=True)
class NodeOptions:
    """What one file is to give, and what the user said of it."""

    gives_features: bool = False
    gives_labels: bool = False
    relabel: bool = False
    text: TextOptions = field(default_factory=TextOptions)
    key: str | None = None
    id: ColumnRef | None = None  # or NO_ID
    columns: Sequence[ColumnRef] | None = None  # of the features
    labels: Sequence[ColumnRef] | None = None
    several_labels: bool = False  # by default in all other columns


@dataclass
class NodeRoles:
    id: int | None = None
    split: int | None = None
    labels: list[int] = field(default_factory=list)
    features: list[int] = field(default_factory=list)


def is_header(row: list[str], below: list[list[str]]) -> bool:
    named = (
        column_names.numbers_rows(row[0])
        or column_names.is_node_id(row[0])
        or column_names.ends_in_id(row[0])
    )
    return named or any(column_names.is_label(name) or column_names.is_split(name) for name in row)


def node_roles(table: FileTable, options: NodeOptions) -> NodeRoles:
    roles = NodeRoles(split=_find_split(table))
    if options.labels is not None:
        roles.labels = [column_names.find_column(column, table) for column in options.labels]
    elif options.gives_labels and not options.several_labels:
        named = column_names.label_column((table.names or [])[: table.width])
        roles.labels = [] if named is None else [named]
    chosen = [column_names.find_column(column, table) for column in options.columns or ()]
    if options.id is None:
        only_labels = options.gives_labels and not (
            options.gives_features or options.several_labels
        )
        roles.id = find_id(table, options.relabel, only_labels, next(iter(roles.labels), None))
        roles.id = None if roles.id in (*chosen, *roles.labels) else roles.id
    elif options.id != NO_ID:
        roles.id = column_names.find_column(options.id, table)

    rest = [i for i in range(table.width) if i not in (roles.id, roles.split)]
    if table.names and column_names.numbers_rows(table.names[0]) and 0 in rest[:-1]:
        rest.remove(0)
    if not rest and (options.gives_features or options.gives_labels):
        raise InvalidValueError(
            f"each row must hold {'an id and ' * (roles.id is not None)}a value"
        )
    if options.gives_labels and options.labels is None:
        roles.labels = _choose_labels(table, options, roles, [i for i in rest if i not in chosen])
    if set(chosen) & set(roles.labels):
        raise InvalidValueError("a column cannot be both a feature and the label")
    if options.gives_features:
        roles.features = chosen or _choose_features(table, options, roles, rest)
    if options.id is None and not chosen and len(table.names or range(table.width)) > 1:
        _refuse_unused_ids(table, roles)
    return roles


def _find_split(table: FileTable) -> int | None:
    for index in range(table.width):
        values = {field.lower() for field in table.column(index) if not is_missing(field)}
        named = column_names.is_split(str(table.title(index)))
        if values and (values & SPLIT_WORDS.keys() if named else "train" in values):
            is_label = column_names.may_be_label(str(table.title(index))) or table.width < 3
            if named or (values <= SPLIT_WORDS.keys() and not is_label):
                return index
    return None


def _choose_labels(
    table: FileTable, options: NodeOptions, roles: NodeRoles, rest: list[int]
) -> list[int]:
    if not rest or (options.several_labels and options.gives_features and not options.columns):
        raise InvalidValueError("it gives the features too, so choose the labels with label=")
    if options.several_labels:
        return rest
    hinted = [index for index in rest if column_names.may_be_label(str(table.title(index)))]
    label = (roles.labels or hinted or rest)[-1]
    title, words = table.title(label), table.holds_strings(label)
    if not (roles.labels or hinted or words):
        if options.gives_features:
            raise InvalidValueError(
                "to give both features and labels, it needs a header that names one column label, "
                "class or y; or choose that column with label="
            )
        if table.format == "Parquet" and roles.id is None:
            return rest
    if table.width == 1 and column_names.is_node_id(str(title)):
        raise InvalidValueError(
            f"it has only the column {title!r}, and no labels; if those are the labels, pass "
            f"label={title!r}"
        )
    rivals = hinted or [index for index in rest if table.holds_strings(index) == words]
    if not roles.labels and len(rivals) > 1:
        bits = all(f in ("0", "1") or is_truth(f) for i in rest for f in table.column(i) if f)
        raise InvalidValueError(
            f"{len(rivals)} columns may be the label; choose with label=, such as label={title!r}"
            + ", or if all are labels, pass kind='labels'" * bits
        )
    values = [field for field in table.column(label) if is_word(field)]
    others = [table.title(index) for index in hinted if index != label]
    if words and len(set(values)) == len(values) > 2 and (others or label not in hinted):
        raise InvalidValueError(
            f"no two nodes share a class in the column {title!r}; choose with label=, such as "
            f"label={(others or [title])[-1]!r}"
        )
    return [label]


def _choose_features(
    table: FileTable, options: NodeOptions, roles: NodeRoles, rest: list[int]
) -> list[int]:
    features = [index for index in rest if index not in roles.labels]
    if not features:
        raise InvalidValueError("it has no column of features beside the label")
    for index in features:
        title, values = table.title(index), table.column(index)
        words = [field for field in values if is_word(field) and not is_truth(field)]
        if len(words) > 1 and len(words) == sum(not is_missing(field) for field in values):
            if table.holds_lists(index):
                continue
            raise InvalidValueError(
                f"the column {title!r} holds words, such as {words[0]!r}; choose the features with "
                "columns=" + ", or if it holds the ids, pass relabel=True" * (index == 0)
            )
        if not options.gives_labels and str(title).lower() in ("label", "class"):
            raise InvalidValueError(
                f"the column {title!r} may be a feature or the label; give this file as the "
                "labels too, or choose the features with columns="
            )
    return features


def _refuse_unused_ids(table: FileTable, roles: NodeRoles) -> None:
    for index, name in enumerate(table.names or [""] * table.width):
        if index in (roles.id, *roles.labels) or not table.sample:
            continue
        counts = table.column(index) == list(map(str, range(len(table.sample))))
        if index not in roles.features and (counts or roles.id is not None):
            continue
        unused_index = name in table.index or (index == 0 and looks_like_ids(table, 0))
        if (roles.id is None and unused_index) or (
            column_names.may_be_id(name) and looks_like_ids(table, index)
        ):
            title = table.title(index)
            raise InvalidValueError(
                f"the column {title!r} looks like ids; pass id={title!r} if it holds the nodes' "
                f"ids, and id={NO_ID!r} if the rows are in the nodes' order"
            )
