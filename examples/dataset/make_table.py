"""Saves the Hugging Face dataset that job.yaml reads."""

from pathlib import Path

from datasets import ClassLabel, Dataset, DatasetDict

splits = DatasetDict(
    train=Dataset.from_dict({"text": ["A joy to use.", "The manual is useless."], "label": [1, 0]}),
    test=Dataset.from_dict({"text": ["Works as promised.", "It broke on the second day."], "label": [1, 0]}),
)
splits.cast_column("label", ClassLabel(names=["bad", "good"])).save_to_disk(Path(__file__).parent / "out" / "reviews")
