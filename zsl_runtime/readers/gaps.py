"""Recognition of gaps: the cells in which a historian says that a sensor gave no reading."""

import math
from collections.abc import Sequence

import numpy as np

from zsl_runtime.errors import InputError
from zsl_runtime.readers.cells import MAX_VALUE, UncachedFormula, is_value
from zsl_runtime.readers.table_rows import Row, format_cell
from zsl_runtime.readers.tables import Table


def is_gap(value: object) -> bool:
    """Return whether `value` is blank, a status such as "Bad", or not a finite number.

    Other text with a digit, such as "12 kPa", is a reading in a wrong form, and is not a gap.
    """
    cell = format_cell(value)
    try:
        return not abs(float(cell)) <= MAX_VALUE
    except ValueError:
        return cell == "#DIV/0!" or not (
            isinstance(cell, UncachedFormula) or any(map(str.isdigit, cell)) or is_value(cell)
        )


def parse_rows_with_gaps(
    table: Table,
    rows: Sequence[Row],
    columns: Sequence[int],
    values: np.ndarray,
    errors: dict[int, str],
) -> dict[int, str]:
    """Parse again the rows that `Table.parse_numbers` rejected, with NaN in `values` for each gap.

    Returns:
        The messages of the rows that still cannot be read.
    """
    remaining_errors = {}
    for index in errors:
        row = rows[index]
        try:
            table.validate_row(row)
            values[index] = [
                math.nan if is_gap(row.cells[column]) else table.parse_number(row, column)
                for column in columns
            ]
        except InputError as error:
            remaining_errors[index] = str(error)
    return remaining_errors
