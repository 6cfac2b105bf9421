"""`<store>/cluster/<id>/`: a folder for each run on a cluster, for what passes between its nodes."""

import os
import re
import shutil
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from rowmill._util.access import Readers
from rowmill._util.files import Location

HEARTBEAT = "heartbeat"
"""A file in each, with the time at which its run was last known to be alive."""
ABANDONED_SECONDS = 86_400
_NAME = re.compile(r"[0-9a-f]{32}")


def create_cluster_folder(store_root: Location) -> Location:
    """On a disk it is private to this user, since it will hold prompts."""
    folder = replace(store_root / "cluster" / uuid.uuid4().hex, limits=frozenset({Readers()}))
    write_heartbeat(folder)
    if folder.is_local:
        folder.fs.chmod(folder.path, 0o700)
    return folder


def write_heartbeat(folder: Location) -> None:
    (folder / HEARTBEAT).write(f"{time.time():.0f}\n".encode())


def remove_cluster_folder(folder: Location) -> None:
    if folder.is_local:
        shutil.rmtree(folder.path, ignore_errors=True)
        return
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(Location.delete, _files_under(folder)))


def remove_abandoned_cluster_folders(store_root: Location) -> None:
    for name in filter(_NAME.fullmatch, (store_root / "cluster").list()):
        if _is_abandoned(folder := store_root / "cluster" / name):
            remove_cluster_folder(folder)


def _is_abandoned(folder: Location) -> bool:
    if folder.is_local and not os.access(folder.path, os.R_OK | os.W_OK):  # It is another user's.
        return False
    try:
        return time.time() - float((folder / HEARTBEAT).read()) > ABANDONED_SECONDS
    except (FileNotFoundError, ValueError):  # A worker wrote into it after its run had removed it.
        return True


def _files_under(folder: Location) -> list[Location]:
    return [
        file
        for name, entry in folder.list().items()
        for file in (_files_under(folder / name) if entry["type"] == "directory" else [folder / name])
    ]
