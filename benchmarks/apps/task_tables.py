"""Prediction tasks on F1DB and on the retail log, as the files that `convert` takes."""

import csv
import gzip
import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from datetime import date, timedelta
from pathlib import Path

Row = dict[str, str]

END_OF_THE_PAST = "2011-11-09"  # 30 days before the log's end

_F1_KEYS = {"drivers": "driver_id", "constructors": "constructor_id", "circuits": "circuit_id"}
_F1_LINKS = {
    "results": ("race", "driver", "constructor"),
    "qualifying": ("race", "driver", "constructor"),
    "driver_standings": ("race", "driver"),
    "constructor_standings": ("race", "constructor"),
}
_TASK = """
[tables.task]
file = {file}
time = "time"
links = {{ {link} = "{entities}" }}

[target]
table = "task"
column = "label"
kind = "{kind}"
known = ["{link}"]
delay = "{days} days"
validation_from = {parts[0]}
test_from = {parts[1]}
"""


def top_3(data: Path, folder: Path) -> Path:
    """Will a driver qualify in the top 3 within 30 days?"""
    return _f1(data, folder, "qualifying", 30, "classes", lambda orders: int(min(orders) <= 3))


def mean_position(data: Path, folder: Path) -> Path:
    """A driver's mean position over the next 60 days."""
    return _f1(data, folder, "results", 60, "numbers", statistics.fmean)


def churn(data: Path, folder: Path, step: int, test_from: str) -> Path:
    """Every `step` days: will a customer of the last 90 days buy nothing in the next 30?"""
    lines = defaultdict(list)
    for row in _read(data / "online_retail/purchases.csv.gz"):
        lines[row["invoice"]].append(row)
    invoices, bought = [], defaultdict[str, list[date]](list)
    for invoice, its in lines.items():
        customer, time = its[0]["customer"], min(row["time"] for row in its)
        amount = sum(int(row["quantity"]) * float(row["price"]) for row in its)
        invoices.append((invoice, customer, time, amount, len(its)))
        bought[customer] += [date.fromisoformat(time[:10])] * (amount > 0)
    _write(folder / "invoices.csv", ("invoice", "customer", "time", "amount", "lines"), invoices)

    rows = []
    for back in reversed(range(266 // step + 1)):
        now = date(2011, 11, 8) - timedelta(back * step)
        for customer, days in bought.items():
            ahead = [(day - now).days for day in days]
            if any(-90 <= lead < 0 for lead in ahead):
                rows.append((customer, now, int(not any(0 <= lead < 30 for lead in ahead))))
    schema = (
        '[tables.invoices]\nkey = "invoice"\ntime = "time"\nlinks = { customer = "customers" }\n'
    )
    parts = "2011-10-01", test_from
    return _task(folder, schema, rows, "customer", "customers", "classes", 30, parts)


def past_purchases(data: Path, folder: Path) -> Path:
    rows = [row for row in _purchases(data) if row[0] < END_OF_THE_PAST]
    return _write(folder / "past.csv", ("time", "customer", "item"), rows)


def map_of_offers(data: Path, offers: Path) -> tuple[float, float]:
    """MAP at 10 on the items that are new to each customer afterwards, and recent popularity's."""
    had, wanted = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
    recent, offered = set(), defaultdict(list)
    for time, customer, item in _purchases(data):
        (had if time < END_OF_THE_PAST else wanted)[customer].add(item)
        recent |= {(customer, item)} if "2011-10-26" <= time < END_OF_THE_PAST else set()
    with offers.open(newline="") as file:
        for row in csv.DictReader(file):
            offered[row["node"]].append(row["prediction"])
    popular = [item for item, _ in Counter(item for _, item in sorted(recent)).most_common(300)]
    new = {c: items - had[c] for c, items in wanted.items() if c in had and items - had[c]}

    def precision(customer: str, items: list[str]) -> float:
        places = [place for place, item in enumerate(items[:10], 1) if item in new[customer]]
        return sum(k / place for k, place in enumerate(places, 1)) / min(10, len(new[customer]))

    return (
        statistics.fmean(precision(c, offered[c]) for c in new),
        statistics.fmean(precision(c, [i for i in popular if i not in had[c]]) for c in new),
    )


def _f1(
    data: Path, folder: Path, table: str, days: int, kind: str, label: Callable[[list[int]], float]
) -> Path:
    first, orders = date(1950, 6, 1), defaultdict(list)
    for row in _read(data / f"f1db/{table}.csv.gz"):
        window = ((date.fromisoformat(row["date"]) - first).days - 1) // days
        if first <= (start := first + timedelta(window * days)) <= date(2026, 5, 1):
            orders[start, row["driver_id"]].append(int(row["order"]))
    rows = [(driver, start, label(its)) for (start, driver), its in sorted(orders.items())]
    schema = f"folder = {json.dumps(str(data / 'f1db'), ensure_ascii=False)}\n"
    schema += "".join(f'[tables.{name}]\nkey = "{key}"\n' for name, key in _F1_KEYS.items())
    schema += '[tables.races]\nkey = "race_id"\ntime = "date"\n'
    schema += 'links = { circuit_id = "circuits" }\n'
    for name, kinds in _F1_LINKS.items():
        links = ", ".join(f'{other}_id = "{other}s"' for other in kinds)
        schema += f'[tables.{name}]\ntime = "date"\nlinks = {{ {links} }}\n'
    parts = "2005-01-01", "2010-01-01"
    return _task(folder, schema, rows, "driver_id", "drivers", kind, days, parts)


def _task(
    folder: Path,
    schema: str,
    rows: Iterable[Sequence[object]],
    link: str,
    entities: str,
    kind: str,
    days: int,
    parts: tuple[str, str],
) -> Path:
    table = _write(folder.resolve() / "task.csv", (link, "time", "label"), rows)
    file, path = json.dumps(str(table), ensure_ascii=False), folder / "task.toml"
    task = _TASK.format(file=file, link=link, entities=entities, kind=kind, days=days, parts=parts)
    path.write_text(schema + task)
    return path


def _purchases(data: Path) -> list[tuple[str, str, str]]:
    rows = _read(data / "online_retail/purchases.csv.gz")
    return [(row["time"], row["customer"], row["item"]) for row in rows if int(row["quantity"]) > 0]


def _read(path: Path) -> list[Row]:
    with gzip.open(path, "rt", encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def _write(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path
