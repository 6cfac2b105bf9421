"""Keys and seeds. Any change here would bill every user again: golden tests hold them still."""

from hashlib import sha256

from rowmill.modes import Mode, RenderedRequest
from rowmill.pipeline.run import Run
from rowmill.store.store import digest_of

KEY_BYTES = 16

# The key of the second and later of equal sampled requests, in DuckDB's SQL.
REPEAT_KEY = f"unhex(sha256(key || encode('#' || occurrence))[:{2 * KEY_BYTES}])"


def job_digest(run: Run, mode: Mode) -> bytes:
    """All that a job's keys share."""
    shared = {"mode": run.job.mode, "model": run.model.identity, "settings": mode.settings, "tag": run.tag}
    return bytes.fromhex(digest_of(shared))


def key_of(job: bytes, draft: RenderedRequest) -> bytes:
    if draft.route or draft.scope:
        return plain_key(job, f"{draft.scope}\n{draft.route or ''}\n".encode() + draft.body)
    return plain_key(job, draft.body)


def plain_key(job: bytes, body: bytes) -> bytes:
    return sha256(job + body).digest()[:KEY_BYTES]


def seed_of(run: Run, body: bytes, occurrence: int, round: int) -> int:
    """Without a seed in the job, `--fresh` gives new samples; with one, it gives the same again."""
    sampling = run.job.sampling
    start = sha256(f"{run.tag if sampling.seed is None else sampling.seed}\n{round}\n".encode() + body).digest()
    # Engines give a request's n samples the seeds that follow its own, and some servers take only 31 bits.
    return (int.from_bytes(start[:4]) + occurrence * sampling.n) % 2**31
