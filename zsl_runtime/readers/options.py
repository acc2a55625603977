"""What a user may state about input files, where the files do not settle it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReadOptions:
    """The reading options of a command. They apply to every file that it reads.

    Attributes:
        encoding: The codec of text files.
        sheet: The sheet to read from a workbook that has several.
        columns: The sensor columns to train on; by default they are selected automatically.
        label_column: The column of labels in a table of samples, if it is not `label`.
    """

    encoding: str = "utf-8"
    sheet: str | None = None
    columns: tuple[str, ...] = ()
    label_column: str | None = None


DEFAULT_READ_OPTIONS = ReadOptions()
