"""Plumbing that knows nothing of jobs: files, scratch space, DuckDB, child processes and secrets."""
