"""Keys and seeds. Any change here would bill every user again: golden tests hold them still."""

import secrets
from dataclasses import dataclass
from hashlib import sha256

import pyarrow as pa
import pyarrow.compute as pc

from rowmill.job.sampling import Sampling
from rowmill.modes import Mode, RenderedRequest
from rowmill.store.fresh_notes import ROUNDS_PER_FRESH
from rowmill.store.key_filter import KEY_BYTES
from rowmill.store.store import digest_of

# The key of the second and later of equal sampled requests, in DuckDB's SQL.
REPEAT_KEY = f"unhex(sha256(key || encode('#' || occurrence))[:{2 * KEY_BYTES}])"


def key_prefix(mode: Mode, tag: str) -> bytes:
    """A digest of all that a step's keys share. `tag` is empty, but for some old outputs: see `store/tags.py`."""
    name = mode.settings.requests.mode
    shared = {"mode": name, "model": mode.model.identity_in_keys, "settings": mode.key_settings, "tag": tag}
    return bytes.fromhex(digest_of(shared))


def key_of(prefix: bytes, request: RenderedRequest) -> bytes:
    start = f"{request.scope}\n{request.route or ''}\n".encode() if request.route or request.scope else b""
    return sha256(prefix + start + request.body).digest()[:KEY_BYTES]


def plain_keys(prefix: bytes, bodies: list[bytes]) -> pa.Array:
    """`key_of` for many requests that have neither a route nor a scope."""
    return pc.binary_slice(pa.array([sha256(prefix + body).digest() for body in bodies], pa.binary()), 0, KEY_BYTES)


@dataclass(frozen=True)
class Seeds:
    """Gives each sampled request a seed of its own."""

    salt: str = ""
    samples: int = 1
    fresh_salt: str = ""
    """For the requests that `fresh` asks again."""

    @classmethod
    def of(cls, sampling: Sampling, tag: str) -> "Seeds":
        """Without a seed in the job, `fresh` gives new samples; with one, it gives the same again."""
        if sampling.seed is None:
            return cls(tag, sampling.n, fresh_salt=secrets.token_hex(8))
        return cls(str(sampling.seed), sampling.n, fresh_salt=str(sampling.seed))

    def seed(self, body: bytes, occurrence: int, round: int) -> int:
        salt = self.salt if round < ROUNDS_PER_FRESH else self.fresh_salt
        start = sha256(f"{salt}\n{round % ROUNDS_PER_FRESH}\n".encode() + body).digest()
        # Engines give a request's n samples the seeds that follow its own, and some servers take only 31 bits.
        return (int.from_bytes(start[:4]) + occurrence * self.samples) % 2**31
