import json
import signal
import uuid
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pytest

import rowmill
from rowmill import BadJob, InputRefused, RowmillError
from support.postgresql import PASSWORD, USER, postgresql
from support.processes import start_rowmill, wait_for

pytestmark = pytest.mark.services

CREDENTIALS = {"postgresql": {"user": USER, "password": "env:SHOP_PASSWORD"}}


@pytest.fixture(scope="module")
def postgres():
    with postgresql() as running:
        yield running


@pytest.fixture
def database(postgres, monkeypatch, tmp_path):
    name = f"shop_{uuid.uuid4().hex}"
    with postgres.connect("postgres") as connection, connection.cursor() as cursor:
        cursor.execute(f"create database {name}")
    monkeypatch.setenv("SHOP_PASSWORD", PASSWORD)
    monkeypatch.chdir(tmp_path)
    return name


@pytest.fixture
def sql(postgres, database):
    def execute(statement):
        with postgres.connect(database) as connection, connection.cursor() as cursor:
            return (
                cursor.execute(statement).fetchall()
                if statement.startswith("select")
                else cursor.executescript(statement)
            )

    execute("create table reviews as select id, 'review ' || id as text from generate_series(0, 4) as id")
    return execute


@pytest.fixture
def job(postgres, database, sql):
    url = postgres.url(database)
    tables = {"input_options": {"table": "reviews"}, "output_options": {"table": "labelled"}}
    return {"input": url, "output": url, "storage_options": CREDENTIALS, **tables}


def test_a_flow_reads_and_replaces_a_table_and_keeps_what_hangs_on_it(run_flow, server, job, sql):
    manifest = run_flow(**job)
    assert sql("select id, output from labelled order by id") == [(n, f"echo review {n}") for n in range(5)]
    assert manifest["output"]["path"] == f"{job['output']}#labelled"
    sql("create view latest as select output from labelled; alter table labelled add primary key (id)")
    sql("update reviews set text = 'changed' where id = 1; delete from reviews where id > 1")
    run_flow(**job)
    assert server.prompts == ["changed"]
    assert sql("select * from latest order by 1") == [("echo changed",), ("echo review 0",)]
    written = [file for file in Path(".rowmill/outputs").rglob("*") if file.is_file()]
    assert sorted(file.name.partition(".")[2] for file in written) == ["labelled.manifest.json", "labelled.report.html"]
    assert not [file for file in written if "7Qx" in file.read_text()]


@pytest.mark.parametrize("select", [[], ["id", "output"]], ids=["same columns", "other columns"])
def test_a_kill_while_publishing_leaves_the_old_table(run, server, postgres, database, job, sql, select):
    run(**job)
    before = sql("select * from labelled order by id")
    sql("update reviews set text = text || '!'")
    # The run stops in its transaction with the old rows gone, until this test gives up its lock.
    wait = "language plpgsql as 'begin perform pg_advisory_xact_lock(7); return{}; end'"
    sql(f"create function on_insert() returns trigger {wait.format(' new')}")
    sql("create trigger stop after insert on labelled for each row when (new.id = 3) execute function on_insert()")
    sql(f"create function on_drop() returns event_trigger {wait.format('')}")
    sql("create event trigger stop on sql_drop when tag in ('DROP TABLE') execute function on_drop()")
    Path("job.yaml").write_text(
        json.dumps(job | {"url": server.url, "model": "m", "prompt": "{{ text }}", "select": select})
    )
    with postgres.connect(database) as holder, holder.cursor() as cursor:
        cursor.execute("select pg_advisory_lock(7)::text").fetchall()
        with start_rowmill("run", "job.yaml", "--no-prefect") as process:
            waiting = "select 1 from pg_stat_activity where wait_event = 'advisory'"
            wait_for(lambda: process.poll() is not None or sql(waiting), what="the run to publish")
            assert process.poll() is None, process.communicate()
            if not select:
                assert sql("select * from labelled order by id") == before, "a reader neither waits nor sees half"
            process.send_signal(signal.SIGKILL)
    assert sql("select * from labelled order by id") == before
    run(**job, select=select)
    assert server.prompts == []
    assert sql("select output from labelled order by id") == [(f"echo review {n}!",) for n in range(5)]
    assert sql("select tablename from pg_tables where schemaname = 'public' order by 1") == [
        ("labelled",),
        ("reviews",),
    ]


def test_values_come_back_as_they_were(run, job, sql):
    values = {
        "text": ("'a'::varchar(5)", "a", "text"),
        "price": ("-1234.50::numeric(8, 2)", Decimal("-1234.50"), "numeric"),
        "fee": ("12.5::money", Decimal("12.50"), "numeric"),
        "fees": ("array[12.34::money]", ["$12.34"], "jsonb"),
        "until": ("array['infinity'::date]", ["infinity"], "jsonb"),
        "wait": ("'1 day'::interval", "1 day", "text"),
        "object": ("4000000000::oid", 4_000_000_000, "bigint"),
        "key": (f"'{uuid.UUID(int=1)}'::uuid", uuid.UUID(int=1), "uuid"),
        "at": ("'2026-01-02 03:00+01'::timestamptz", datetime(2026, 1, 2, 2, tzinfo=UTC), "timestamp with time zone"),
        "day": ("'2026-01-02'::date", date(2026, 1, 2), "date"),
        "tags": ("array['x', null]", ["x", None], "text[]"),
        "facts": ("""'{"n": 1}'::jsonb""", {"n": 1}, "jsonb"),
        "shares": ("array[0.5]", [0.5], "jsonb"),
        "host": ("'10.0.0.1/8'::inet", "10.0.0.1/8", "text"),
        "bytes": (r"'\x00ff'::bytea", b"\0\xff", "bytea"),
        "none": ("null::int", None, "integer"),
    }
    columns = ", ".join(f"{value} as {name}" for name, (value, _, _) in values.items())
    fields = job | {"input_options": {"query": f"select {columns};"}, "select": list(values)}
    assert rowmill.run(run.job(**fields), progress=False).to_list() == [{name: one[1] for name, one in values.items()}]
    assert sql(f"select {', '.join(f'pg_typeof({name})::text' for name in values)} from labelled") == [
        tuple(one[2] for one in values.values())
    ]
    same = ["price", "key", "at", "day", "tags", "facts", "bytes"]
    assert sql(f"select count(*) from labelled join (select {columns}) as given using ({', '.join(same)})") == [(1,)]


def test_embeddings_structs_and_many_rows_are_written(run, job, sql):
    sql('create schema "My ML"')
    count = 20_000
    vectors = pa.array([[0.5, 1.0], None] * (count // 2), pa.list_(pa.float32(), 2))
    rows = pa.table({"text": ["a"] * count, "vector": vectors, "fields": [{"n": n} for n in range(count)]})
    run(**job | {"input": rows, "input_options": {}, "output_options": {"table": "My ML.labelled"}})
    totals = """select count(*), sum(vector[1]), max((fields->'n')::int) from "My ML".labelled"""
    assert sql(totals) == [(count, count / 4, count - 1)]
    back = rowmill.run(
        run.job(
            **job
            | {
                "input_options": {"table": "My ML.labelled"},
                "output_column": "again",
                "output_options": {"table": "labelled"},
            }
        ),
        limit=3,
    )
    assert back.to_arrow()["vector"].to_pylist() == [[0.5, 1.0], None, [0.5, 1.0]]


def query(text):
    return {"input_options": {"query": text}}


@pytest.mark.parametrize(
    ("setup", "fields", "kind", "message"),
    [
        (
            "",
            {"storage_options": {"user": USER, "password": "wrong-9Zq7"}},
            RowmillError,
            "password authentication failed",
        ),
        ("", {"input_options": {"table": "Reviews"}}, InputRefused, r"no table Reviews\. Its tables are reviews"),
        ("", query("select txt from reviews"), InputRefused, 'column "txt" does not exist'),
        ("create sequence s", query("select text, nextval('s') from reviews"), InputRefused, "read-only"),
        ("", query("select text, 1 / (3 - id) as n from reviews"), InputRefused, "division by zero"),
        ("", query("select text, array[[1], [2]] as a from reviews"), InputRefused, "a holds arrays of several dim"),
        ("", query("select text, 'infinity'::date as d from reviews"), InputRefused, "d holds infinity"),
        ("", {"output_options": {"table": "nowhere.labelled"}}, RowmillError, 'schema "nowhere" does not exist'),
        ("", {"output_options": {"table": "public.reviews"}}, BadJob, "the input reads it"),
        ("", query("select text, 'NaN'::numeric as n from reviews"), InputRefused, "n holds NaN"),
        ("", query("select text, '24:00'::time as t from reviews"), InputRefused, "t holds the time 24:00"),
        ("create table labelled (id int); create view v as table labelled", {}, RowmillError, "the view v needs it"),
        ("", {"output_column": "x" * 50}, BadJob, "names of 1 to 63 bytes"),
        ("create view labelled as select * from reviews", {}, RowmillError, "it is not a table"),
        (
            "create table labelled (id int primary key); create table notes (id int references labelled)",
            {},
            RowmillError,
            "a foreign key of notes",
        ),
    ],
)
def test_a_mistake_is_named_before_anything_is_asked(run, server, job, sql, setup, fields, kind, message):
    sql(setup or "analyze reviews")
    with pytest.raises(kind, match=message) as refused:
        run(**job | fields)
    assert server.prompts == [] and "9Zq7" not in str(refused.value)


def test_a_table_that_the_input_reads_is_found_however_it_is_named(run, server, job, sql):
    run(**job)
    sql("create view seen as select id from labelled")
    incremental = query("select reviews.* from reviews, seen where reviews.id > seen.id")
    with pytest.raises(BadJob, match="labelled would be replaced, and the input reads it"):
        run(**job | incremental | {"input": job["input"].replace("127.0.0.1", "localhost")})


def test_text_is_right_in_a_database_that_is_not_utf8(run, postgres, job):
    with postgres.connect("postgres") as connection, connection.cursor() as cursor:
        cursor.execute("create database latin encoding 'LATIN1' template template0")
    url = postgres.url("latin")
    run(**job | {"input": url, "output": url} | query("select 'caf' || chr(233) as text"))
    with postgres.connect("latin") as connection, connection.cursor() as cursor:
        assert cursor.execute("select ascii(right(output, 1)), length(output) from labelled").fetchall() == [(233, 9)]
