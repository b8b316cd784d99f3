"""The command line. Exit status: 0 for success, 1 for a failed check, 2 for bad input."""

from ampc.cli.app import main, script

__all__ = ["main", "script"]
