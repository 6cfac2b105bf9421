import json
import os
import sqlite3
import stat
from contextlib import closing
from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rowmill
from rowmill import BadJob, InputRefused, RowmillError
from rowmill.job.dates import dated


@pytest.fixture
def file(tmp_path):
    return tmp_path / "my shop?.db"


@pytest.fixture
def sql(file):
    def execute(statement, rows=None):
        with closing(sqlite3.connect(file)) as connection, connection:
            return (connection.executemany(statement, rows) if rows else connection.execute(statement)).fetchall()

    execute("create table reviews (id integer primary key, text text)")
    execute("insert into reviews values (?, ?)", [(n, f"review {n}") for n in range(5)])
    return execute


@pytest.fixture
def label(run, file, sql):
    usual = {
        "input": file,
        "input_options": {"table": "reviews"},
        "output": file,
        "output_options": {"table": "labelled"},
    }
    return lambda **fields: run(**usual | fields)


def test_a_table_in_and_a_table_out(run, server, file, sql, label):
    manifest = label()
    assert sql("select id, output, output_error from labelled") == [(n, f"echo review {n}", None) for n in range(5)]
    assert (manifest["output"]["path"], manifest["output"]["format"]) == (f"{file}#labelled", "sql")
    assert json.loads((run.folder / "my shop?.db.labelled.manifest.json").read_text())["rows"]["total"] == 5
    sql("create index by_id on labelled (id)")
    sql("update reviews set text = 'changed' where id = 1")
    sql("delete from reviews where id > 2")
    label()
    assert server.prompts == ["changed"]
    assert sql("select output from labelled indexed by by_id order by id") == [
        ("echo review 0",),
        ("echo changed",),
        ("echo review 2",),
    ]


def test_other_columns_make_the_table_anew(sql, label, caplog):
    label()
    label(select=["id", "output"])
    assert sql("select * from labelled limit 1") == [(0, "echo review 0")]
    assert "made anew, with no indexes or grants: its columns differed in text, " in caplog.text


def test_a_query_keeps_its_order_and_a_sample_is_a_file(run, sql, label):
    query = "with odd as (select * from reviews where id % 2) select text from odd order by id desc ; -- newest first"
    label(input_options={"query": query})
    assert sql("select text from labelled") == [("review 3",), ("review 1",)]
    label(limit=1)
    assert pq.read_table(run.folder / "my shop?.db.labelled.sample.parquet")["text"].to_pylist() == ["review 0"]
    assert len(sql("select * from labelled")) == 2


def test_a_columns_type_comes_from_all_of_its_values(run, file, sql):
    sql("create table late (text, later, number, wide, mixed, bytes, never)")
    rows = [("a", None, 1, 2**60 + 1, 7, None, None)] * 3000 + [("", "late", 1.5, 0.5, "007", b"\0\xff", None)]
    sql("insert into late values (?, ?, ?, ?, ?, ?, ?)", rows)
    result = rowmill.run(run.job(input=file, input_options={"table": "late"}), progress=False).to_arrow()
    assert [tuple(row.values())[:7] for row in result[-2:].to_pylist()] == [
        ("a", None, 1.0, str(2**60 + 1), "7", None, None),
        ("", "late", 1.5, "0.5", "007", b"\0\xff", None),
    ]


def test_values_that_sqlite_has_no_type_for_are_text(sql, label):
    row = {"text": "a", "day": date(2026, 1, 2), "at": datetime(2026, 1, 2, 3), "price": Decimal("0.10"), "on": True}
    row |= {"tags": ["x"], 'a "b"; drop table reviews': {"n": 1}, "share": 0.1}
    label(
        input=pa.Table.from_pylist([row]), input_options={}, select=list(row), output_options={"table": '"a.b ""c"""'}
    )
    assert sql('select * from "a.b ""c"""') == [
        ("a", "2026-01-02", "2026-01-02T03:00:00", "0.10", 1, '["x"]', '{"n":1}', 0.1)
    ]


def test_a_failure_while_publishing_leaves_the_old_table(sql, label):
    label()
    before = sql("select * from labelled")
    sql("create unique index one_answer on labelled (output)")
    with pytest.raises(RowmillError, match=r"labelled: cannot write: .*UNIQUE.* The table is as it was"):
        label(prompt="same{{ text[:0] }}")
    assert sql("select * from labelled") == before


def test_the_files_beside_a_private_database_are_private(run, file, label):
    file.chmod(0o600)
    label()
    for made in (*run.folder.glob("*.db.labelled.*"), run.store):
        assert stat.S_IMODE(os.stat(made).st_mode) & 0o077 == 0, made


def test_a_job_file_may_spell_it_as_sqlalchemy_does(run, server, sql, file):
    job = run.folder / "job.yaml"
    fields = {"input": f"sqlite:///{file.name}", "input_options": {"table": "Reviews"}, "input_column": "text"}
    job.write_text(
        json.dumps(fields | {"output": "new/out.sqlite", "output_options": {"table": "t"}, "url": server.url})
    )
    assert rowmill.check(job).rows == 5 and not (run.folder / "new").exists()
    rowmill.run(job, progress=False)
    with closing(sqlite3.connect(run.folder / "new" / "out.sqlite")) as connection:
        assert connection.execute("select count(*) from t").fetchall() == [(5,)]


def test_a_date_is_filled_into_queries_and_tables(run):
    job = run.job(
        input_options={"query": "select * from t where day = '{date-1}'"}, output_options={"table": "t_{date:%Y%m%d}"}
    )
    filled = dated(job, datetime(2027, 1, 1))
    assert (filled.input_options.query[-12:], filled.output_options.table) == ("'2026-12-31'", "t_20270101")


@pytest.mark.parametrize(
    ("fields", "kind", "message"),
    [
        ({"input_options": {}}, BadJob, r"is a database\. Its tables are reviews\. Set input_options\.table"),
        ({"input_options": {"table": "reveiws"}}, InputRefused, r"there is no table reveiws\. Its tables are reviews"),
        ({"input_options": {"query": "select txt from reviews"}}, InputRefused, "no such column: txt"),
        ({"input_options": {"query": "delete from reviews"}}, InputRefused, "cannot read"),
        ({"input_options": {"query": "select text, id, id from reviews"}}, InputRefused, "2 columns are named id"),
        ({"input_options": {"query": "select * from reviews where 0"}}, InputRefused, "there are no rows"),
        ({"input_options": {"query": "select cast(x'e9' as text) as text"}}, InputRefused, "column text, among rows 1"),
        ({"output_options": {"table": "temp.labelled"}}, BadJob, "would be a temporary table"),
        ({"output_options": {"table": "main.Reviews"}}, BadJob, "would be replaced, and the input reads it"),
        ({"output_options": {}}, BadJob, r"Set output_options\.table"),
        ({"output": "out.parquet"}, BadJob, r"output_options\.table: it needs a database"),
        ({"input": "mysql://127.0.0.1/shop"}, BadJob, r"input_options\.table: it needs a database"),
        ({"input": "missing.db"}, InputRefused, "there is no such file"),
    ],
)
def test_a_mistake_is_named_before_anything_is_asked(server, sql, label, fields, kind, message):
    with pytest.raises(kind, match=message):
        label(**fields)
    assert server.prompts == [] and sql("select count(*) from reviews") == [(5,)]


def test_a_view_is_not_replaced(server, sql, label):
    sql("create view labelled as select 1")
    with pytest.raises(RowmillError, match=r"cannot write: .*view"):
        label()
    assert server.prompts == []


@pytest.mark.parametrize("source", ["(select 1), [reviews]", "`reviews` indexed by by_text", "seen"])
def test_the_table_that_a_query_reads_is_not_replaced(sql, label, source):
    sql("create index by_text on reviews (text)")
    sql("create view seen as select * from reviews")
    with pytest.raises(BadJob, match="reviews would be replaced, and the input reads it"):
        label(input_options={"query": f"select text from {source}"}, output_options={"table": "reviews"})


def test_a_column_that_is_all_null_today_keeps_its_type_and_the_table_its_indexes(sql, label):
    sql("alter table reviews add stars integer default 5")
    label()
    sql("create index by_stars on labelled (stars)")
    sql("update reviews set stars = null")
    label()
    assert sql("select distinct stars from labelled indexed by by_stars") == [(None,)]
    assert sql("select type from pragma_table_info('labelled') where name = 'stars'") == [("INTEGER",)]


def test_a_dated_database_has_a_steady_store(run, label):
    manifest = label(output=f"sqlite:///{run.folder}/days/{{date}}/out.db")
    assert manifest["store"]["path"] == f"{run.folder}/days/.rowmill"


@pytest.mark.parametrize("password", ["Sekr3t#9", "Sekr3t/9", "Sekr3t[9]", "9@Sekr3t", "Sekr3t?a=9", "Sekr3t 9"])
def test_a_url_whose_password_could_not_be_hidden_is_refused_without_showing_it(password):
    with pytest.raises(BadJob, match="percent-encode") as refused:
        rowmill.check(input=f"postgresql://me:{password}@127.0.0.1:1/shop", model="m")
    assert "Sekr3t" not in str(refused.value)


def test_a_second_statement_after_a_line_of_dashes_is_refused(label):
    with pytest.raises(InputRefused, match="cannot read"):
        label(input_options={"query": f"select * from reviews; {'-' * 120}\nselect 1"})
