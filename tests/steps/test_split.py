"""Where a text is cut."""

import random
from itertools import pairwise

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from rowmill.steps.text_parts import estimated_starts, split_text, tokenizer_starts
from support.models import CHAT, SENTENCES

PIECES = [
    "the",
    "river",
    "unbelievably",
    "3.14159",
    "naïve",
    "世界和平",
    "🙂",
    "x" * 90,
    ".",
    ",",
    "?",
    " ",
    " ",
    " ",
    "\n",
    "\n\n",
]


@pytest.mark.parametrize("model", [CHAT, SENTENCES])
def test_parts_fit_their_size_and_lose_no_text(model):
    file = hf_hub_download(model, "tokenizer.json")
    tokenizer, starts = Tokenizer.from_file(file), tokenizer_starts(file)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    chance = random.Random(0)
    for _ in range(150):
        text, size = "".join(chance.choices(PIECES, k=chance.randrange(200))), chance.randint(4, 60)
        overlap = chance.choice([0, chance.randrange(size)])
        parts = list(split_text(text, size, overlap, starts))
        assert all(0 < len(tokenizer.encode(part, add_special_tokens=False)) <= size for part in parts)
        if not overlap:
            assert "".join("".join(parts).split()) == "".join(text.split())
        assert all(part in text for part in parts)
        assert not parts or (text.lstrip().startswith(parts[0]) and text.rstrip().endswith(parts[-1]))


def test_a_part_ends_at_the_strongest_break_in_its_second_half():
    def parts(text):
        return list(split_text(text, 8, 0, estimated_starts))

    assert parts("a b c d e\n\nf. g h i") == ["a b c d e", "f. g h i"]
    assert parts("a b c d e. f g h i") == ["a b c d e.", "f g h i"]
    assert parts("a\n\nb c d e f g h i j") == ["a\n\nb c d e f g", "h i j"]
    assert parts(" \n ") == []


def test_each_part_repeats_the_end_of_the_one_before_and_no_word_is_left_out():
    words = [f"{number:03}" for number in range(100)]
    parts = [part.split() for part in split_text(" ".join(words), 10, 3, estimated_starts)]
    assert all(later[:3] == earlier[-3:] for earlier, later in pairwise(parts))
    assert [*parts[0], *(word for part in parts[1:] for word in part[3:])] == words
    assert {len(part) for part in parts[:-1]} <= set(range(6, 11))


@pytest.mark.parametrize("separator", ["\n\n", "\n", ". ", " "])
def test_an_edit_changes_only_the_parts_near_it(separator):
    chance = random.Random(0)
    lines = [" ".join(f"{chance.randrange(1000)}" for _ in range(8)) for _ in range(500)]
    before = set(split_text(separator.join(lines), 200, 20, estimated_starts))
    for line in range(0, 200, 20):
        edited = separator.join([*lines[:line], "a line that was not there before", *lines[line:]])
        assert 1 <= len(set(split_text(edited, 200, 20, estimated_starts)) - before) <= len(before) / 4


def test_a_split_counts_with_the_tokenizer_that_it_names(steps):
    text = "unbelievably " * 6
    assert len(steps([text], {"name": "part", "split": "text", "size": 2})) == 6
    assert len(steps([text], {"name": "part", "split": "text", "size": 8, "tokenizer": SENTENCES})) == 6
    assert len(steps([text], {"name": "part", "split": "text", "size": 8})) == 2
