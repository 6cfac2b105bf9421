"""What `--fresh` leaves behind: a tag for one output, which is part of its keys from then on."""

import secrets

from rowmill.store.store import Store


class Tags:
    def __init__(self, store: Store, output: str) -> None:
        self._store = store
        self._output = output
        self._note = store.note("tags", output) or {"tag": "", "published": True}

    @property
    def current(self) -> str:
        return self._note["tag"]

    @property
    def unfinished(self) -> bool:
        """Whether a fresh run began and never published. The next one resumes it."""
        return not self._note["published"]

    def renew(self) -> None:
        self._write(secrets.token_hex(8), published=False)

    def adopt(self, tag: str) -> None:
        self._write(tag, published=True)

    def finish(self, tag: str) -> None:
        if self.unfinished and tag == self.current:
            self._write(tag, published=True)

    def _write(self, tag: str, *, published: bool) -> None:
        self._note = {"output": self._output, "tag": tag, "published": published}
        self._store.write_note("tags", self._output, self._note)
