import pytest

from support.commands import invoke
from support.rows import reviews, write_rows


@pytest.fixture
def store(run):
    """Twenty answers in use, and ten that an edit left behind."""
    run()
    write_rows(run.input, reviews(30)[10:])
    run()
    return run.store


def test_info_tells_used_answers_from_unused(store):
    assert "20 used by 1 output, 10 unused" in invoke("store", "info", store).stdout


def test_a_dry_run_removes_nothing(store):
    before = sorted(store.rglob("*"))
    assert "Would remove 10 answers" in invoke("store", "prune", store, "--older-than", 0, "--dry-run").stdout
    assert sorted(store.rglob("*")) == before


def test_pruning_spares_young_answers_and_all_that_are_in_use(store, run, server):
    assert "Removed 0 answers" in invoke("store", "prune", store).stdout
    assert "Removed 10 answers" in invoke("store", "prune", store, "--older-than", 0).stdout
    run(reviews(30))
    assert sorted(server.prompts) == sorted(row["text"] for row in reviews(10))


def test_a_size_bound_takes_young_unused_answers_too_but_none_in_use(store):
    said = invoke("store", "prune", store, "--max-size", "1B").stdout
    assert "Removed 10 answers" in said
    assert "over --max-size" in said
    assert "Removed 20 answers" in invoke("store", "prune", store, "--max-size", "1B", "--forget-after", 0).stdout
    assert "0 answers, 0 B in all" in invoke("store", "info", store).stdout


def test_pruning_removes_damaged_files(store):
    torn = next(store.glob("answers/*/*.parquet"))
    torn.write_bytes(b"PAR1")
    assert f"damaged: {torn.name}" in invoke("store", "info", store).stdout
    assert "1 damaged file" in invoke("store", "prune", store).stdout
    assert not torn.exists()


def test_a_folder_that_is_no_store_is_refused(tmp_path):
    result = invoke("store", "prune", tmp_path)
    assert (result.exit_code, "there is no store here" in result.stderr) == (2, True)
