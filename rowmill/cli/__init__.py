"""The `rowmill` command. Each subcommand imports what it needs only when it runs, so that help comes at once."""

from rowmill.cli.app import main

__all__ = ["main"]
