"""Where a job's input is, be it files or a table. Nothing here reads a row."""

from rowmill._util.files import Location
from rowmill.data.connectors import addressed_table
from rowmill.data.connectors.sqlite import Sqlite
from rowmill.data.input_files import files_folder, names_one_file, would_match
from rowmill.job.settings import InputSettings


def single_file(settings: InputSettings) -> Location | None:
    """The input, if it is one file."""
    if table := addressed_table(settings):
        return table.file if isinstance(table, Sqlite) else None
    return Location.of(settings.path, settings.storage_options) if names_one_file(settings) else None


def input_folder(settings: InputSettings) -> Location:
    """What the relative paths in the input's cells start from."""
    table = addressed_table(settings)
    return table.folder() if table else files_folder(settings)


def would_read(settings: InputSettings, target: Location) -> bool:
    """Whether the input would take in this file, which need not exist yet."""
    return not addressed_table(settings) and would_match(settings, target)
