"""Folders that are tables. Such a folder holds deleted, outdated and cached rows too, so its files are not its rows."""

import json
import re
from collections.abc import Collection
from typing import Any

from rowmill._util.files import Location
from rowmill.errors import BadJob, InputRefused, StorageError, did_you_mean

DELTA = "a Delta table"
DATASET = "a Hugging Face dataset"
DATASET_DICT = "a Hugging Face DatasetDict"
DATASET_CACHE = "a cache folder of Hugging Face datasets"
_ICEBERG = "an Iceberg table"
_HUDI = "a Hudi table"
_LANCE = "a Lance dataset"
_ICEBERG_METADATA = re.compile(r"(v\d+|\d{5,}-[0-9a-f-]{36})(\.gz)?\.metadata\.json(\.gz)?")

# How each of the others becomes an Arrow stream.
_STREAMS = {
    _ICEBERG: "catalog.load_table(name).scan().to_arrow_batch_reader()",
    _HUDI: "pyarrow.Table.from_batches(HudiTableBuilder.from_base_uri(path).build().read_snapshot())",
    _LANCE: "lance.dataset(path).scanner().to_reader()",
    DATASET_CACHE: "datasets.load_dataset(name, split=split)",
}


def layout_of(folder: Location, names: Collection[str] | None = None) -> str | None:
    """None for a folder of loose files. `names` are those in it."""
    names = folder.list() if names is None else names
    if "_delta_log" in names:
        return DELTA
    if ".hoodie" in names:
        return _HUDI
    if "_versions" in names and any(name.endswith(".manifest") for name in (folder / "_versions").list()):
        return _LANCE
    if "metadata" in names and any(map(_ICEBERG_METADATA.fullmatch, (folder / "metadata").list())):
        return _ICEBERG
    if "dataset_dict.json" in names:
        return DATASET_DICT
    if "dataset_info.json" in names and "state.json" in names:
        return DATASET
    if "dataset_info.json" in names and any(name.endswith(".arrow") for name in names):
        return DATASET_CACHE
    return None


def table_above(folder: Location) -> tuple[Location, str] | None:
    """The table that this folder is a partition of, or holds the data files of."""
    while ("=" in folder.name or folder.name == "data") and folder.parent.name:
        folder = folder.parent
        try:
            layout = layout_of(folder)
        except StorageError:  # A job may have the right to list only its own input.
            return None
        if layout in (DELTA, _ICEBERG, _HUDI, _LANCE):
            return folder, layout
    return None


def not_loose_files(folder: Location, layout: str) -> InputRefused:
    cause = f"{folder} is {layout}, whose files may hold rows that are no longer in it, so they are not read one by one"
    if layout == DELTA:
        return InputRefused(f"{cause}. Set input to that folder itself. To take some of its rows, set where.")
    remedy = f"Pass it in from Python as an Arrow stream: rowmill.run(input={_STREAMS[layout]}, ...)"
    return InputRefused(f"{cause}. {remedy}")


def dataset_files(folder: Location, names: Collection[str]) -> list[str]:
    """Those that `save_to_disk` wrote. `map` and `filter` leave their caches beside them."""
    files = _listed(folder / "state.json", "_data_files")
    return _all_there(folder, [file["filename"] for file in files], names)


def split_folder(folder: Location, names: Collection[str], wanted: str | None) -> list[str]:
    split = choose_split(_listed(folder / "dataset_dict.json", "splits"), wanted, str(folder))
    return _all_there(folder, [split], names)


def choose_split(splits: list[str], wanted: str | None, place: str) -> str:
    if wanted in splits or (wanted is None and len(splits) == 1):
        return wanted or splits[0]
    known = ", ".join(splits) or "none"
    if wanted is None:
        raise BadJob(f"{place}: its splits are {known}. Set input_options.split to one.")
    hint = did_you_mean(wanted, splits) or " Set input_options.split to one."
    raise BadJob(f"{place}: there is no split {wanted}, only {known}.{hint}")


def _listed(file: Location, key: str) -> list[Any]:
    try:
        return list(json.loads(file.read())[key])
    except (ValueError, KeyError, TypeError):
        raise InputRefused(f"{file}: it is not as save_to_disk writes it. Copy or save the dataset again.") from None


def _all_there(folder: Location, wanted: list[str], names: Collection[str]) -> list[str]:
    if absent := [name for name in wanted if name not in names]:
        raise InputRefused(f"{folder}: {absent[0]} is missing from the dataset. Copy or save it again.")
    return wanted
