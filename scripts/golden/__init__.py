"""Golden dumps, as docs/reference/golden-format.md describes them. `dump_golden.py` is the command."""


class DumpError(Exception):
    """A problem with the user's arguments or files. Its text says what to do."""
