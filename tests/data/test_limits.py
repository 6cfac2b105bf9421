import gzip
import subprocess
import sys

import pytest

READ = """
import resource, sys
from pathlib import Path
from rowmill.data import ingest
from rowmill.errors import InputRefused
from rowmill.job.settings import InputSettings

resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**30, 3 * 2**30))
for path in map(Path, sys.argv[1:]):
    try:
        ingest(InputSettings(str(path)), path.parent / ".scratch")
    except InputRefused as error:
        print(error)
print(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads its peak memory from /proc")
def test_a_record_of_gigabytes_is_refused_under_a_cap_on_memory_and_time(data):
    starts = {
        "line.csv": b"id,text\n1,",
        "quote.csv": b'id,text\n1,"\n',
        "a.jsonl": b'{"a":1}\n{"a":"',
        "a.json": b'[\n{"a":"',
    }
    four_gigabytes = gzip.compress(b"a" * 2**22) * 1024
    paths = [data.file(f"{name}.gz", gzip.compress(start) + four_gigabytes) for name, start in starts.items()]
    done = subprocess.run([sys.executable, "-c", READ, *paths], capture_output=True, text=True, check=True)
    *refusals, peak_kib = done.stdout.splitlines()
    assert ["line 2: the record is larger than 64 MiB" in refusal for refusal in refusals] == [True] * 4
    assert int(peak_kib) < 2**20


@pytest.mark.parametrize(
    ("name", "layout"), [("a.csv", 'id,text\n1,"%s"\n'), ("a.jsonl", '{"text":"%s"}\n'), ("a.json", '[{"text":"%s"}]')]
)
def test_the_limit_on_a_record_is_an_option(data, name, layout):
    path = data.file(name, layout % ("a" * (2**20 + 100)))
    assert "input_options.max_record_mb" in data.refusal(path, max_record_mb=1, mark=True)
    assert data.read(path, max_record_mb=2).rows == 1


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '{"a":'), ("a.json", "[")])
def test_endless_nesting_is_refused(data, name, start):
    assert "nested more than 200 levels" in data.refusal(data.file(name, start + "[" * 10**6))


def test_a_new_key_on_every_row_is_refused(data):
    path = data.file("a.jsonl", "".join(f'{{"k{number}":1}}\n' for number in range(30_000)))
    assert "more than 20,000 columns" in data.refusal(path)
