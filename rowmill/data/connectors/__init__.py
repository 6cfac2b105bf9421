"""Tables that are more than their files, each through its own library: Delta Lake, databases and the Hub."""

from rowmill.data.connectors import hub
from rowmill.data.connectors.base import TableInput
from rowmill.data.connectors.database import database_at
from rowmill.data.connectors.delta import DeltaLake
from rowmill.data.input_files import table_folder
from rowmill.job.settings import InputSettings


def table_input(settings: InputSettings) -> TableInput | None:
    """None for an input of files."""
    if table := addressed_table(settings):
        return table
    folder = table_folder(settings)
    return DeltaLake(folder, settings.path, settings.storage_options, settings.options.version) if folder else None


def addressed_table(settings: InputSettings) -> TableInput | None:
    """One that its address alone shows to be a table."""
    options = settings.options
    if options.format and "://" not in settings.path and not (options.table or options.query):
        return None  # Whatever its extension, it is no SQLite file.
    if database := database_at(settings.path, options.table, settings.storage_options, query=options.query):
        return database
    if hub.is_dataset(settings.path):
        return hub.HubDataset(settings.path, options, settings.storage_options)
    return None
