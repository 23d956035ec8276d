"""Prepares F1DB for `wholestore convert`: will a driver qualify in the top 3 within 30 days?

    python f1db_top3.py F1DB FOLDER [--until YEAR]

F1DB is the folder of its tables, and docs/datasets.md says where they come from.
FOLDER gets F1DB's tables up to that season, f1db.toml, and questions.csv, which asks every 30 days
about each driver who takes part in a qualifying in the next 30.
"""

import argparse
import csv
import gzip
import shutil
from datetime import date, timedelta
from pathlib import Path

FIRST_DAY, WINDOW = date(1950, 6, 1), timedelta(days=30)


def read(path: Path, last_day: date) -> list[dict[str, str]]:
    with gzip.open(path, "rt", encoding="utf-8", newline="") as file:
        return [row for row in csv.DictReader(file) if row.get("date", "") <= str(last_day)]


def write(path: Path, rows: list[dict[str, str]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def questions(qualifying: list[dict[str, str]], last_day: date) -> list[dict[str, str]]:
    """Only those whose 30 days have passed by `last_day`."""
    answers: dict[tuple[date, str], bool] = {}
    for row in qualifying:
        windows = (date.fromisoformat(row["date"]) - timedelta(days=1) - FIRST_DAY) // WINDOW
        asked = FIRST_DAY + windows * WINDOW, row["driver_id"]
        if windows >= 0 and asked[0] + WINDOW <= last_day:
            answers[asked] = answers.get(asked, False) or int(row["order"]) <= 3
    return [
        {"question": f"{day} {who}", "date": str(day), "driver_id": who, "top3": str(int(top3))}
        for (day, who), top3 in sorted(answers.items())
    ]


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("f1db", type=Path, help="the folder of its tables")
    parser.add_argument("folder", type=Path, help="the folder to write")
    parser.add_argument("--until", type=int, default=9999, metavar="YEAR", help="the last season")
    options = parser.parse_args()
    if not (options.f1db / "qualifying.csv.gz").is_file():
        parser.error(f"{options.f1db} has no qualifying.csv.gz")

    last_day, paths = date(options.until, 12, 31), options.f1db.glob("*.csv.gz")
    tables = {path.name.removesuffix(".gz"): read(path, last_day) for path in paths}
    qualifying = tables["qualifying.csv"]
    last_day = min(last_day, date.fromisoformat(max(row["date"] for row in qualifying)))
    tables["questions.csv"] = questions(qualifying, last_day)
    options.folder.mkdir(parents=True, exist_ok=True)
    for name, rows in tables.items():
        write(options.folder / name, rows)
    shutil.copy(Path(__file__).with_name("f1db.toml"), options.folder)


if __name__ == "__main__":
    main()
