"""Makes the SQLite database that job.yaml reads."""

import sqlite3
from contextlib import closing
from pathlib import Path

FILE = Path(__file__).parent / "out" / "shop.db"
TEXTS = ["Works as promised.", "It broke on the second day.", None, "The manual is useless."]

FILE.parent.mkdir(exist_ok=True)
with closing(sqlite3.connect(FILE)) as database, database:
    database.execute("create table if not exists reviews (id integer primary key, text text)")
    database.executemany("insert or replace into reviews values (?, ?)", enumerate(TEXTS, 1))
