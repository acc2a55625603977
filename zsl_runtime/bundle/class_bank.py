"""The classes that a model chooses among, and the bank rows that represent them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from zsl_runtime.bundle.manifest import ClassInfo
from zsl_runtime.utils.names import NameIndex


@dataclass(frozen=True)
class ClassEntry:
    """One class of a bank.

    Attributes:
        info: Its record in the manifest.
        description: (description_dim,); zeros if the class has no description.
        rows: Its bank rows, (row_count, row_dim). Classes may differ in `row_count`.
        example_mean: The mean embedding of its few-shot examples, if it has any.
    """

    info: ClassInfo
    description: np.ndarray
    rows: np.ndarray
    example_mean: np.ndarray | None = None


class ClassBank:
    """An immutable list of classes, in the layout that the `score` graph takes.

    Attributes:
        classes: The entries, in order.
        names: Each class's name.
        seen: Whether each class is seen.
        score_bias: Each class's bias, which is added to its gated score.
        class_indices: The class of each bank row, in ascending order.
        graph_inputs: The bank's inputs to the `score` graph, by name.
    """

    def __init__(self, classes: Sequence[ClassEntry]) -> None:
        self.classes = tuple(classes)
        self.names = [entry.info.name for entry in classes]
        self.seen = np.array([entry.info.seen for entry in classes])
        self.score_bias = np.array([entry.info.score_bias for entry in classes], np.float32)
        row_counts = [len(entry.rows) for entry in classes]
        self.class_indices = np.repeat(np.arange(len(classes), dtype=np.int64), row_counts)
        self.graph_inputs = {
            "bank": np.concatenate([entry.rows for entry in classes]),
            "owners": self.class_indices,
            "seen": self.seen[self.class_indices],
        }

    @cached_property
    def index(self) -> NameIndex:
        """Maps a class name to its index."""
        return NameIndex(self.names, "class")

    def upsert_classes(self, entries: Sequence[ClassEntry]) -> "ClassBank":
        """Return a bank in which each of `entries` replaces the class of its name, or is last."""
        classes = list(self.classes)
        for entry in entries:
            index = self.index.get(entry.info.name)
            if index is None:
                classes.append(entry)
            else:
                classes[index] = entry
        return ClassBank(classes)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays that a bundle stores, by stored key."""
        means = [entry.example_mean for entry in self.classes if entry.example_mean is not None]
        return {
            "descriptions": np.stack([entry.description for entry in self.classes]),
            "bank": self.graph_inputs["bank"],
            "owners": self.class_indices,
            "example_means": np.stack(means) if means else np.empty((0, 0), np.float32),
        }

    @classmethod
    def from_arrays(cls, infos: Sequence[ClassInfo], arrays: dict[str, np.ndarray]) -> "ClassBank":
        """Invert `to_arrays`, or raise ValueError if `arrays` do not match `infos`."""
        class_indices = arrays["owners"]
        bank_rows = arrays["bank"]
        if (
            class_indices.shape != bank_rows.shape[:1]
            or not np.array_equal(np.unique(class_indices), np.arange(len(infos)))
            or (np.diff(class_indices) < 0).any()
            or len(arrays["example_means"]) != sum(info.example_count > 0 for info in infos)
        ):
            raise ValueError("the bank does not match the list of classes")
        class_rows = np.split(bank_rows, np.flatnonzero(np.diff(class_indices)) + 1)
        means = iter(arrays["example_means"])
        classes = zip(infos, arrays["descriptions"], class_rows, strict=True)
        return cls(
            [
                ClassEntry(info, description, rows, next(means) if info.example_count else None)
                for info, description, rows in classes
            ]
        )


def reduce_class_scores(row_scores: np.ndarray, class_indices: np.ndarray) -> np.ndarray:
    """Return the maximum score of each class's bank rows, (samples, classes).

    Args:
        row_scores: (samples, bank rows).
        class_indices: The class of each bank row; sorted, and with every class present.
    """
    if len(class_indices) == class_indices[-1] + 1:
        return row_scores
    first_rows = np.flatnonzero(np.diff(class_indices, prepend=-1))
    return np.maximum.reduceat(row_scores, first_rows, axis=1)
