import json
import statistics
from itertools import combinations

import pytest
from click.testing import CliRunner
from tokenizers import Tokenizer, models

from rowmill.cli.app import main
from support.rows import read_rows

# Each of the first six is special by another of a model's files. The last has no embedding.
WORDS = ["<added>", "<eos>", "<stop>", "<pad>", "<unk>", "<extra>", *(f"w{n}" for n in range(40)), "beyond"]
ORDINARY = set(range(6, 46))


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="<unk>"))
    tokenizer.add_special_tokens(["<added>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {
        "config": {"vocab_size": 46, "max_position_embeddings": 4096, "eos_token_id": 1, "pad_token_id": None},
        "generation_config": {"eos_token_id": [1, 2]},
        "tokenizer_config": {"pad_token": {"content": "<pad>"}, "unk_token": "<unk>", "add_bos_token": True},
        "special_tokens_map": {"additional_special_tokens": ["<extra>"]},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@pytest.fixture
def command(model, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    return lambda options: CliRunner().invoke(main, ["workload", "--model", str(model), *options.split()])


@pytest.fixture
def workload(command):
    def lines(options):
        result = command(options)
        assert result.exit_code == 0, result.stderr
        return [json.loads(line) for line in result.stdout.splitlines()]

    return lines


def prompts(lines):
    return [line["body"]["prompt"] for line in lines]


def shared_tokens(one, other):
    return next(place for place, (a, b) in enumerate(zip(one, other, strict=True)) if a != b)


def test_by_default_requests_arrive_together_with_2048_tokens_in_and_128_out(workload):
    second = workload("-n 2")[1]
    assert len(second["body"].pop("prompt")) == 2048
    assert second == {
        "source_index": 1,
        "arrived_at": 0,
        "input_length": 2048,
        "output_length": 128,
        "session_id": 1,
        "runtime_block_ids": list(range(128, 256)),
        "body": {"min_tokens": 128, "max_tokens": 128, "ignore_eos": True},
    }


def test_no_token_is_special_and_every_first_token_differs(workload):
    found = prompts(workload("-n 40 --input-length 50"))
    assert sorted(prompt[0] for prompt in found) == sorted(ORDINARY)
    assert {token for prompt in found for token in prompt} == ORDINARY


@pytest.mark.parametrize("length", [1, 8, 10, 17])
def test_a_session_shares_exactly_its_prefix_and_block_ids_say_so(workload, length):
    lines = workload(f"-n 60 --input-length 18 --prefixes 2 --prefix-length {length} --block-size 4")
    assert [line["session_id"] for line in lines] == [0, 1] * 30
    for one, other in combinations(lines, 2):
        shared = shared_tokens(*prompts([one, other]))
        assert shared == (length if one["session_id"] == other["session_id"] else 0)
        assert len(set(one["runtime_block_ids"])) == 4
        assert set(one["runtime_block_ids"]) & set(other["runtime_block_ids"]) == set(
            one["runtime_block_ids"][: shared // 4]
        )


def test_a_skew_spreads_output_lengths_around_their_median_and_changes_no_prompt(workload):
    load = "-n 1000 --input-length 4 --prefixes 40 --prefix-length 1 --output-length 50"
    lines = workload(f"{load} --output-skew 1 --max-output-length 300")
    lengths = [line["output_length"] for line in lines]
    assert 45 <= statistics.median(lengths) <= 55 < 70 < statistics.mean(lengths)
    assert max(lengths) == 300
    assert [(line["body"]["min_tokens"], line["body"]["max_tokens"]) for line in lines] == [(n, n) for n in lengths]
    assert prompts(lines) == prompts(workload(load))


def test_skewed_lengths_stay_between_one_token_and_the_end_of_the_context(workload):
    lines = workload("-n 40 --input-length 10 --output-length 5 --output-skew 4 --max-model-len 30")
    lengths = [line["output_length"] for line in lines]
    assert (min(lengths), max(lengths)) == (1, 20)


def test_the_seed_decides_the_load(workload):
    load = "-n 3 --input-length 20 --prefix-length 5 --output-skew 1"
    assert workload(load) == workload(load) != workload(f"{load} --seed 1")


def test_a_load_may_fill_the_context(workload):
    assert len(workload("-n 1 --input-length 4095 --output-length 1")) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-n 0", "--requests"),
        ("-n -3", "--requests"),
        ("-n 1 --input-length 0", "--input-length"),
        ("-n 1 --output-length 0", "--output-length"),
        ("-n 1 --output-skew nan", "not a finite number"),
        ("-n 1 --temperature inf", "not a finite number"),
        ("-n 1 --input-length 4000 --output-length 97", "do not fit the 4,096 tokens"),
        ("-n 1 --max-model-len 2100", "do not fit the 2,100 tokens"),
        ("-n 1 --output-skew 1 --max-output-length 3000", "or --max-output-length"),
        ("-n 1 --output-skew 1 --max-output-length 100", "less than --output-length"),
        ("-n 1 --max-output-length 200", "no effect without --output-skew"),
        ("-n 41", "has 40 ordinary tokens"),
        ("-n 41 --prefixes 41 --prefix-length 4", "--prefixes: 41 prefixes"),
        ("-n 81 --prefixes 2 --prefix-length 4", "at most 80"),
        ("-n 2 --prefixes 3 --prefix-length 4", "more than the 2 requests"),
        ("-n 2 --prefixes 2", "needs --prefix-length"),
        ("-n 2 --prefix-length 2048", "no token of its own"),
        ("-n 1 -o s3://bucket/load.jsonl", "not a local file"),
    ],
)
def test_an_impossible_load_is_refused_and_the_old_file_stays(command, tmp_path, options, message):
    file = tmp_path / "load.jsonl"
    file.write_text("old")
    result = command(f"-o {file} {options}")
    assert (result.exit_code, file.read_text()) == (2, "old")
    assert message in result.stderr


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", "{", "cannot read"),
        ("config.json", "{}", "--max-model-len"),
    ],
)
def test_a_model_that_does_not_say_enough_is_refused(command, model, file, content, message):
    (model / file).unlink()
    if content:
        (model / file).write_text(content)
    result = command("-n 1")
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_a_load_runs_in_raw_mode(command, run):
    result = command(f"-n 3 --input-length 5 --output-length 2 --temperature 0 -o {run.input}")
    assert result.stderr == f"Wrote 3 requests to {run.input}.\n"
    bodies = [line["body"] for line in read_rows(run.input)]
    manifest = run(mode="raw", body_column="body", prompt=None)
    assert (manifest["rows"]["inferred"], manifest["rows"]["failed"]) == (3, 0)
    assert sorted(run.server.bodies, key=str) == sorted(bodies, key=str)
    assert {body["temperature"] for body in bodies} == {0}
