"""A job's SQL expression, and its mistakes. DuckDB gets only the columns that it names, and no file."""

import re
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from rowmill._util import jsontext, sql
from rowmill.data import JSON, match_column
from rowmill.data.cells import to_python
from rowmill.data.schema import leaves
from rowmill.errors import BadJob, InputRefused, did_you_mean
from rowmill.steps.syntax import cause_of, columns_in


class Expression:
    """Raises BadJob for a mistake that shows without the table."""

    def __init__(self, text: str, field: str, input_name: str, scratch: Path) -> None:
        self.text, self.field = text, field
        self._input_name, self._scratch = input_name, scratch
        with sql.connect_without_files(scratch) as database:
            self.names = columns_in(text, field, database)
            self._time_zone = _time_zone(database)

    def connect(self, readable: Path | None = None) -> duckdb.DuckDBPyConnection:
        """It keeps none: a step may be pickled, and one that a daemon thread frees at exit would abort the process."""
        database = sql.connect_without_files(self._scratch, but=readable)
        if _time_zone(database) != self._time_zone:  # A cluster's node must put a time on the same day as its driver.
            database.execute("SET TimeZone = ?", [self._time_zone])
        return database

    def __str__(self) -> str:
        return " ".join(self.text.split())

    def columns(self, schema: pa.Schema) -> dict[str, str]:
        """The table's spelling of each of `names`. Raises InputRefused."""
        found: dict[str, str] = {}
        for name in self.names:
            if (column := match_column(name, schema.names)) is None:
                cause = f"{self.field} uses {name}, but the columns are {', '.join(schema.names)}"
                raise InputRefused(f"{self._input_name}: {cause}.{self._hint(name, schema)}")
            if twin := [other for other in found if other.lower() == name.lower()]:
                if found[twin[0]] != column:
                    raise BadJob(f"{self.field}: SQL cannot tell {twin[0]} from {name}. Rename one of the columns.")
            else:
                found[name] = column
        return found

    def _hint(self, name: str, schema: pa.Schema) -> str:
        if name.lower() == "row_error":
            return " row_error is added after the last step. Here, name a step's own error column."
        if re.search(rf"\b{re.escape(name)}\s*->(?!>)", self.text) and "list_" in self.text:
            return f" Write a function of a list's items as lambda {name}: ..."
        may_be_text = f'"{name}"' in self.text or "'" not in self.text
        return did_you_mean(name, schema.names) or " Name one of them." + f" For text, write '{name}'." * may_be_text

    def arguments(self, rows: pa.Table, sources: dict[str, str]) -> pa.Table:
        """The columns as DuckDB gets them. `sources` is what `columns` gave."""
        columns = {name: rows[column] for name, column in sources.items()}
        for name, cells in columns.items():
            # A column is JSON when its cells are of several types. As JSON, the text A1 would be "A1", with quotes.
            is_entered = re.search(rf"""{re.escape(name)}"?\s*[.\[]""", self.text, re.IGNORECASE)
            if cells.type == JSON and not is_entered:
                columns[name] = pa.array(map(_as_text, to_python(cells)), pa.string())
            elif pa.types.is_floating(cells.type):
                columns[name] = without_nan(cells)
        return pa.table(columns or {"_": pa.nulls(len(rows), pa.bool_())})

    def unfit(self, error: Exception, schema: pa.Schema) -> BadJob:
        """For DuckDB's refusal to bind it."""
        cause, types = cause_of(error), {name: schema.field(one).type for name, one in self.columns(schema).items()}
        if "volatile" in cause:
            cause = "it gives other values on each run, so no run could resume"
            remedy = "To pick rows by chance, write a condition such as hash(id) % 10 = 0."
        elif "WHERE clause cannot contain aggregates" in cause:
            cause, remedy = "it sums up several rows", "Put it in metrics, or use a list function such as list_avg."
        elif "UNNEST" in cause:
            cause, remedy = "it gives several rows", "Use an explode step."
        elif "GROUP BY" in cause:
            cause, remedy = "it gives a value for each row", "Sum it up, as with avg(...) or count(*) filter (...)."
        elif "avg(BOOLEAN)" in cause:
            remedy = "For the share that is true, write avg((...)::int)."
        elif "VARCHAR" in cause and (texts := [name for name, kind in types.items() if _is_text(kind)]):
            remedy = (
                f"If {texts[0]} holds numbers, write {texts[0]}::double, or give it a type in input_schema or in its "
                "step's output_schema."
            )
        else:
            lines = [line for line in str(error).splitlines() if line.startswith(("Did you mean", "Candidate Entr"))]
            remedy = " ".join(lines) or "Correct it."
        return BadJob(f"{self.field}: {self} cannot be computed: {cause}. {remedy}")


def may_fit_later(error: duckdb.Error, arguments: pa.Schema) -> bool:
    """A function's column has no type until it has a value, and nor has any other that is all null."""
    return isinstance(error, duckdb.BinderException) and any(pa.null() in leaves(field.type) for field in arguments)


def with_plain_numbers(text: str, kind: str, arguments: pa.Schema) -> str:
    """DuckDB's sums are 128-bit integers, and its 0.5 is a decimal. Both would reach pandas as Decimal objects."""
    plain = re.sub(r"\bU?HUGEINT\b", "BIGINT", kind)
    has_decimals = any(pa.types.is_decimal(leaf) for field in arguments for leaf in leaves(field.type))
    if not (has_decimals or re.search("decimal|numeric", text, re.IGNORECASE)):
        plain = re.sub(r"\bDECIMAL\(\d+, ?\d+\)", "DOUBLE", plain)
    return text if plain == kind else f"CAST({text} AS {plain})"


def without_nan(numbers: pa.Array) -> pa.Array:
    """To DuckDB, NaN is greater than any number, and spoils a mean."""
    return pc.if_else(pc.is_nan(numbers), None, numbers)


def _as_text(value: object) -> bytes | None:
    if value is None:
        return None
    return value.encode(errors="replace") if isinstance(value, str) else jsontext.dumps(value)


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view(), JSON)


def _time_zone(database: duckdb.DuckDBPyConnection) -> str:
    return str(database.execute("SELECT current_setting('TimeZone')").fetchall()[0][0])
