"""The columns of a class table that a trained model uses, and their types."""

from collections.abc import Sequence

from zsl_runtime.bundle.manifest import DescriptionSource
from zsl_runtime.bundle.schema import ColumnSchema
from zsl_runtime.readers.table_rows import Row
from zsl_runtime.readers.tables import Table
from zsl_runtime.utils.names import normalize_name


class ModelColumns:
    """Reads a class table's columns as a model's sources define them, whatever the cells suggest.

    Attributes:
        names: The attribute columns, as the training table spelled them.
        schema: The schema of the numeric attributes.
        uses_text: Whether a source encodes a column of text.
    """

    def __init__(self, sources: Sequence[DescriptionSource]) -> None:
        attribute_sources = [source for source in sources if source.kind == "attributes"]
        self.names = [
            name for source in attribute_sources for name in (*source.names, *source.categories)
        ]
        self.schema = [column for source in attribute_sources for column in _get_schema(source)]
        self.uses_text = any(source.kind in ("text", "tfidf") for source in sources)
        self._attribute_keys = set(map(normalize_name, self.names))
        self._ignored_keys = {normalize_name(name) for source in sources for name in source.ignored}
        self._categorical_names = {name for source in sources for name in source.categories}
        self._has_percent_sign = {  # format 1 does not record it
            column.name: column.has_percent_sign
            for source in sources
            for column in source.schema or ()
        }

    def is_attribute(self, header: str) -> bool:
        """Return whether the model has a numeric or categorical attribute called `header`."""
        return normalize_name(header) in self._attribute_keys

    def is_ignored(self, header: str) -> bool:
        """Return whether training skipped a column called `header`."""
        return normalize_name(header) in self._ignored_keys

    def find_columns(self, table: Table) -> dict[str, int]:
        """Return the index in `table` of each attribute that it has."""
        return {
            name: column for name in self.names if (column := table.index.get(name)) is not None
        }

    def parse_cell(self, table: Table, row: Row, name: str) -> str | float:
        """Return the value in `row` of the attribute `name`: a category or a number.

        A percentage stays text, as `encode_descriptions` needs its sign to check its scale.
        """
        column = table.index[name]
        if name in self._categorical_names:
            return table.get_text(row, column)
        cell = row.cells[column].strip()
        if cell.endswith("%") and name not in self._has_percent_sign:
            return cell
        number = table.parse_number(row, column)
        is_percentage = cell.endswith("%") and self._has_percent_sign[name]
        return f"{100 * number:.15g}%" if is_percentage else number


def _get_schema(source: DescriptionSource) -> list[ColumnSchema]:
    """Return the stored schema or, for format 1, one from the numeric attributes' bounds."""
    # The one-hot attributes are last.
    numeric_count = source.dim - sum(map(len, source.categories.values()))
    return source.schema or [
        ColumnSchema(name=source.names[index], low=source.low[index], high=source.high[index])
        for index in range(numeric_count)
    ]
