"""Reads a table as a stored run with run.rules=1 did: DuckDB guesses its form, and may leave rows out."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainer.data.records.cells import Dialect, Wanted, find_column
from trainer.data.records.table_file import JSON, PARQUET, extension
from trainer.data.records.typed_file import as_text, connected


def read_guessed(path: Path, wanted: Wanted, dialect: Dialect) -> Iterator[tuple[Any, ...]]:
    source, values = _source(path, dialect)
    with connected(path) as query:
        kinds = {name: kind for name, kind, *_ in query(f"DESCRIBE FROM {source}", **values)}
        texts = [as_text(f"#{place}", kind) for place, kind in enumerate(kinds.values(), start=1)]
        cells = [texts[find_column(path, key, name, list(kinds))] for key, name in wanted]
        filled = " OR ".join(f"trim({text}) != ''" for text in texts)
        rows = query(f"SELECT {', '.join([filled, *cells])} FROM {source}", **values)
        yield from ((number, *row) for number, (has_content, *row) in enumerate(rows, start=1) if has_content)


def _source(path: Path, dialect: Dialect) -> tuple[str, dict[str, str]]:
    if extension(path) in PARQUET:
        return "read_parquet($file, hive_partitioning=false)", {}
    if extension(path) in JSON:
        as_typed = "maximum_depth=1, sample_size=-1, map_inference_threshold=-1, field_appearance_threshold=0"
        return f"read_json($file, hive_partitioning=false, {as_typed})", {}
    fixed, values = "all_varchar=true, header=true, quote=$quote, escape=$quote, comment=''", {"quote": dialect.quote}
    if dialect.separator:
        fixed, values["separator"] = f"{fixed}, delim=$separator", dialect.separator
    return f"read_csv($file, hive_partitioning=false, {fixed})", values
