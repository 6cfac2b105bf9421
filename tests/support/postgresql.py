"""A real PostgreSQL server on loopback, which asks for a password."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from adbc_driver_postgresql import dbapi

from rowmill._util.child import Child, private_folder
from support.processes import free_port, wait_for

USER, PASSWORD = "tests", "p@ss word/7Qx&9"


@dataclass
class Server:
    port: int

    def url(self, database):
        return f"postgresql://127.0.0.1:{self.port}/{database}"

    def connect(self, database, autocommit=True):
        keywords = f"host=127.0.0.1 port={self.port} dbname={database} user={USER} password='{PASSWORD}'"
        return dbapi.connect(keywords, autocommit=autocommit)


@contextmanager
def postgresql():
    installed = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    assert installed, "PostgreSQL is missing: run `make test-services`"
    programs, port = installed[-1].parent, free_port()
    # It does not run as root, and another user cannot reach pytest's folders.
    user = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"] if os.geteuid() == 0 else []
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        if user:
            shutil.chown(folder, "nobody")
        Path(folder, "password").write_text(PASSWORD)
        initdb = [programs / "initdb", "-D", "data", "-U", USER, "--pwfile=password", "-A", "scram-sha-256"]
        subprocess.run([*user, *initdb, "-E", "UTF8", "--no-locale", "-N"], cwd=folder, check=True, capture_output=True)
        command = [f"{programs}/postgres", "-D", f"{folder}/data", "-h", "127.0.0.1", "-p", str(port), "-k", "", "-F"]
        child = Child([*user, *command], os.environ, private_folder())
        try:
            is_ready = [programs / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(port)]
            wait_for(lambda: not child.running or subprocess.call(is_ready) == 0, what="PostgreSQL")
            assert child.running, child.log.read_text()
            yield Server(port)
        finally:
            child.stop()
