import random
from hashlib import md5
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rowmill import BadJob
from rowmill._util import sql
from rowmill._util.blobs import read_blobs
from rowmill._util.files import Location
from rowmill.errors import StorageError
from rowmill.store import Answer, Index, ModelCache, Store
from rowmill.store.compaction import FAN_IN, compact, rewrite
from rowmill.store.index import Wanted
from rowmill.types import Request


@pytest.fixture
def cache(tmp_path):
    return ModelCache(Location.of(tmp_path / "cache [1]"))


NAMES = [b"first wins", b"retried", b"same moment", b"torn", b"late", *(b"%d" % number for number in range(FAN_IN))]


def key_of(name):
    return md5(name).digest()


def add(cache, name, payload, round=0):
    return cache.add([(Request(key_of(name), b"", round=round), Answer(payload, "stop"))], 0)[0]


def fill(cache):
    for number in range(FAN_IN):
        add(cache, b"%d" % number, b"answer %d" % number)
    return {b"%d" % number: b"answer %d" % number for number in range(FAN_IN)}


@pytest.fixture
def cached(cache, tmp_path_factory):
    def read(names=NAMES):
        by_key = {key_of(name): name for name in names}
        scratch = tmp_path_factory.mktemp("scratch") / "a [b]*"
        index = Index(cache, scratch)
        index.select([pa.array(list(by_key))], len(names))
        index.refresh()
        with sql.connect(scratch) as database:
            index.load(database, Wanted())
            found = database.sql('SELECT key, "at", size FROM answers').to_arrow_table().to_pydict()
        payloads = read_blobs(index.payloads, found["at"], found["size"])
        return {by_key[key]: payload for key, payload in zip(found["key"], payloads, strict=True)}

    return read


def test_of_two_answers_every_reader_picks_the_same_before_and_after_compaction(cache, cached, monkeypatch):
    add(cache, b"first wins", b"z")
    add(cache, b"first wins", b"a")
    add(cache, b"retried", b"invalid")
    add(cache, b"retried", b"valid", round=1)
    monkeypatch.setattr("time.time_ns", lambda: 1_700_000_000_000_000_000)
    for number in range(FAN_IN):
        add(cache, b"same moment", b"%d" % number)
    before = cached()
    assert (before[b"first wins"], before[b"retried"]) == (b"z", b"valid")
    assert len(compact(cache)) == 1
    assert cached() == before


def test_a_compaction_that_crashed_before_its_deletes_leaves_no_copies_for_good(cache, cached, monkeypatch):
    answers = fill(cache)
    with monkeypatch.context() as patch:
        patch.setattr(Location, "delete", lambda self: None)
        compact(cache)
    assert cached() == answers
    (name,) = compact(cache)
    assert pq.read_metadata((cache.folder / name).path).num_rows == FAN_IN


def test_a_compaction_deletes_only_the_files_that_it_read_whole(cache, cached, monkeypatch):
    answers = fill(cache)
    torn = add(cache, b"torn", b"x")
    (cache.folder / torn).write(b"PAR1")
    listed = cache.files()
    add(cache, b"late", b"came after the listing")
    compact(cache, listed)
    assert torn in cache.files()
    assert cached() == answers | {b"late": b"came after the listing"}


def test_a_listed_file_that_is_gone_means_list_again(cache, cached, monkeypatch):
    answers, real_read = fill(cache), ModelCache.read

    def compact_behind_the_readers_back(self, name):
        monkeypatch.undo()
        compact(cache)
        return real_read(self, name)

    monkeypatch.setattr(ModelCache, "read", compact_behind_the_readers_back)
    assert cached() == answers


def test_an_io_error_is_retried_and_then_stops_but_is_never_damage(cache, cached, monkeypatch, quick_retries):
    answers, kind = fill(cache), type(cache.folder.fs)
    real, faults = kind.cat_file, [OSError("I/O error"), b"short read"]

    def flaky(self, path, **part):
        fault = faults.pop() if faults else None
        if isinstance(fault, OSError):
            raise fault
        return fault or real(self, path, **part)

    monkeypatch.setattr(kind, "cat_file", flaky)
    assert cached() == answers
    faults += [OSError("I/O error")] * 10
    with pytest.raises(StorageError, match="cannot read: I/O error"):
        cached()


def fill_large(cache, files=1, rows=1500):
    """Each file is large enough to be probed, and nearly all of it is payloads."""
    answers = {b"large %d" % number: random.Random(number).randbytes(1000) for number in range(files * rows)}
    pairs = [(Request(key_of(name), b""), Answer(payload, "stop")) for name, payload in answers.items()]
    for start in range(0, len(pairs), rows):
        cache.add(pairs[start : start + rows], 0)
    return answers


def test_a_look_up_reads_no_payload_of_a_large_file_without_its_keys(cache, cached, monkeypatch):
    answers, kind, sizes = fill_large(cache, files=3), type(cache.folder.fs), []
    real, size = kind.cat_file, max(cache.files().values())

    def counted(self, path, **part):
        sizes.append(len(content := real(self, path, **part)))
        return content

    monkeypatch.setattr(kind, "cat_file", counted)
    assert cached([b"new %d" % number for number in range(100)]) == {}
    assert len(sizes) == 2 * 3
    assert sum(sizes) < size / 5
    sizes.clear()
    assert cached([b"new", b"large 2000"]) == {b"large 2000": answers[b"large 2000"]}
    assert sum(sizes) < size * 1.2


def test_damage_anywhere_in_a_large_file_gives_no_answer_and_hides_no_other_files(cache, cached, caplog):
    answers, first = fill_large(cache), Path((cache.folder / next(iter(cache.files()))).path)
    add(cache, b"large 1", b"asked again")
    whole, chance = first.read_bytes(), random.Random(0)
    footer = len(whole) - pq.read_metadata(first).serialized_size
    in_keys_and_payloads = [*range(4, 100, 8), whole.index(answers[b"large 0"])]
    for place in [*in_keys_and_payloads, *chance.sample(range(footer, len(whole)), 20)]:
        first.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << chance.randrange(8)]) + whole[place + 1 :])
        caplog.clear()
        assert cached([b"large 0", b"large 1"]) == {b"large 1": b"asked again"}
        assert "is damaged" in caplog.text


@pytest.mark.parametrize("harm", [lambda part: part[:-1], lambda part: bytes(len(part)), lambda part: b""])
def test_a_bad_read_of_a_part_hides_no_answer(cache, cached, monkeypatch, harm):
    answers, real = fill_large(cache), Location.read_range
    monkeypatch.setattr(Location, "read_range", lambda self, start, end: harm(real(self, start, end)))
    assert cached([b"large 7"]) == {b"large 7": answers[b"large 7"]}


def test_a_large_file_that_is_compacted_away_while_it_is_probed_is_found_again(cache, cached, monkeypatch):
    answers, real = fill_large(cache), Location.read_range

    def compact_after_the_footer(self, start, end):
        monkeypatch.undo()
        footer = real(self, start, end)
        rewrite(cache, [self.name])
        return footer

    monkeypatch.setattr(Location, "read_range", compact_after_the_footer)
    assert cached([b"large 7"]) == {b"large 7": answers[b"large 7"]}


def test_the_highest_round_counts_answers_that_were_not_looked_up(cache, tmp_path):
    cache.add([(Request(key_of(b"other"), b"", round=2048), Answer(random.Random(0).randbytes(2 << 20)))], 0)
    index = Index(cache, tmp_path / "index")
    index.select([pa.array([key_of(b"own")])], 1)
    index.refresh()
    with sql.connect(tmp_path) as database:
        assert (index.highest_round(database), index.payloads.stat().st_size) == (2048, 0)


def test_a_store_of_a_later_format_is_refused(tmp_path):
    (tmp_path / "rowmill-store.json").write_text('{"format": 2}')
    with pytest.raises(BadJob, match="Upgrade Rowmill"):
        Store(Location.of(tmp_path)).create()
