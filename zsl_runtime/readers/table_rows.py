"""The rows that every table format is converted to, and the reader of each binary format."""

import re
import weakref
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from zsl_runtime.errors import InputError, import_optional
from zsl_runtime.readers.cells import TypedNumber, UncachedFormula

MAX_WORKBOOK_BYTES = 2 << 30
_PARQUET_BATCH_VALUES = 1 << 16
_PERCENT_FORMAT_PATTERN = re.compile(r"""(?:"[^"]*"|[\\_*].|[^"\\_*%])*%""")


class Row(NamedTuple):
    """One row of a table.

    Attributes:
        number: The row number that an editor or a spreadsheet shows.
        cells: The unparsed text of each cell.
        error: Why the cells cannot be assigned to columns; empty if they can.
        sheet: The sheet's name, if several sheets are read.
    """

    number: int
    cells: list[str]
    error: str = ""
    sheet: str = ""


def get_row_length(cells: list[str]) -> int:
    """Return the number of cells without the trailing empty ones."""
    return next((index + 1 for index in reversed(range(len(cells))) if cells[index].strip()), 0)


def format_cell(value: object) -> str:
    """Return the text of a value of any type."""
    if isinstance(value, str):
        return value
    if isinstance(value, Real) and not isinstance(value, bool):
        return TypedNumber(value)
    return "" if value is None else str(value)


def create_rows(records: Iterable[Iterable[object]]) -> Iterator[Row]:
    """Yield the non-empty records as rows, numbered from 0."""
    for number, values in enumerate(records):
        cells = list(map(format_cell, values))
        if any(map(str.strip, cells)):
            yield Row(number, cells)


def read_parquet_rows(path: Path) -> Iterator[Row]:
    """Yield the column names as row 0, then every row."""
    arrow = import_optional("pyarrow", "parquet", "Reading a Parquet file")
    parquet = import_optional("pyarrow.parquet", "parquet", "Reading a Parquet file")
    try:
        with path.open("rb") as stream:
            file = parquet.ParquetFile(stream, buffer_size=1 << 16, pre_buffer=False)
            names = file.schema_arrow.names
            # pandas stores an unnamed index under such a name.
            yield Row(0, ["" if name.startswith("__index_level_") else name for name in names])
            number = 0
            batch_size = max(1, _PARQUET_BATCH_VALUES // max(1, len(names)))
            for batch in file.iter_batches(batch_size, use_threads=False):
                columns = [_format_arrow_column(arrow, column) for column in batch.columns]
                for cells in zip(*columns, strict=True):
                    number += 1
                    yield Row(number, list(cells))
    except (OSError, ValueError, arrow.ArrowException) as error:
        raise InputError(f"{path}: this Parquet file cannot be read ({error}).") from error


def _format_arrow_column(arrow: Any, column: Any) -> list[str]:
    try:
        texts = column.cast(arrow.string()).to_pylist()
    except arrow.ArrowException:  # nested or binary values, which matter only if they are used
        return [f"<{column.type}>"] * len(column)
    is_number = arrow.types.is_floating(column.type) or arrow.types.is_decimal(column.type)
    cell_type = TypedNumber if is_number else str
    return ["" if text is None else cell_type(text) for text in texts]


class Workbook:
    """An xlsx file. It stays open for as long as this object exists.

    Attributes:
        sheets: The names of all worksheets.
        visible_sheets: The names of those that are not hidden.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._files = ExitStack()
        weakref.finalize(self, self._files.close)
        with self._convert_errors():
            with zipfile.ZipFile(path) as archive:
                uncompressed_size = sum(member.file_size for member in archive.infolist())
            if uncompressed_size > MAX_WORKBOOK_BYTES:
                raise ValueError(
                    f"the uncompressed size exceeds the limit of {MAX_WORKBOOK_BYTES >> 30} GiB; "
                    "save it as CSV"
                )
            self._values = self._load_workbook(data_only=True)
        worksheets = self._values.worksheets
        self.sheets: list[str] = [sheet.title for sheet in worksheets]
        self.visible_sheets = [
            sheet.title for sheet in worksheets if sheet.sheet_state == "visible"
        ]

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # openpyxl has no error class of its own for a damaged file
            raise InputError(f"{self._path}: this workbook cannot be read ({error}).") from error

    def _load_workbook(self, data_only: bool) -> Any:
        import openpyxl

        file = self._files.enter_context(self._path.open("rb"))
        return openpyxl.load_workbook(file, read_only=True, data_only=data_only)

    def _read_formula_rows(self, name: str) -> Iterator[tuple[int, Any]]:
        sheet = self._load_workbook(data_only=False)[name]
        sheet.reset_dimensions()
        yield from enumerate(sheet.iter_rows(), 1)

    def read_rows(self, name: str) -> Iterator[Row]:
        """Yield the non-empty rows of the sheet `name`."""
        from openpyxl.cell.read_only import EMPTY_CELL

        # openpyxl gives either values or formulas. These are read only if a cell has no value.
        formula_rows = self._read_formula_rows(name)
        with self._convert_errors():
            sheet = self._values[name]
            sheet.reset_dimensions()  # some writers record the wrong size
            for number, row in enumerate(sheet.iter_rows(), 1):
                cells = list(map(_format_workbook_cell, row))
                blank_columns = [
                    column
                    for column, cell in enumerate(row)
                    if cell.value is None and cell is not EMPTY_CELL and cell.data_type == "n"
                ]
                if blank_columns:
                    formulas = next(row for index, row in formula_rows if index == number)
                    for column in blank_columns:
                        if formulas[column].data_type == "f":
                            cells[column] = UncachedFormula()
                if any(cell.strip() or isinstance(cell, UncachedFormula) for cell in cells):
                    yield Row(number, cells)


def _format_workbook_cell(cell: Any) -> str:
    text = format_cell(cell.value)
    # A quoted or escaped % is a literal, which does not scale the value.
    if isinstance(text, TypedNumber) and _PERCENT_FORMAT_PATTERN.match(cell.number_format):
        return TypedNumber(f"{cell.value * 100:.15g}%")
    return text
