"""The folder in the store through which a run's nodes pass files to each other."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rowmill._util.files import Location
from rowmill.errors import StorageError
from rowmill.store.cluster_folders import create_cluster_folder, remove_cluster_folder, write_heartbeat

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 3600


@contextmanager
def shared_folder(store_root: Location) -> Iterator[Location]:
    """Blocks. It is removed at the end; if the run is killed, `rowmill store prune` removes it a day later."""
    folder, ended = create_cluster_folder(store_root), threading.Event()

    def keep_alive() -> None:
        while not ended.wait(_HEARTBEAT_SECONDS):
            with suppress(StorageError):
                write_heartbeat(folder)

    threading.Thread(target=keep_alive, name="rowmill-heartbeat", daemon=True).start()
    try:
        yield folder
    finally:
        ended.set()
        try:
            remove_cluster_folder(folder)
        except StorageError as error:
            log.warning("%s, which holds prompts, is left for `rowmill store prune`: %s", folder, error.__cause__)
