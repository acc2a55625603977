"""Adding classes to a bank from descriptions or examples, and removing them."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from zsl_runtime.backends.head import EmbeddedBatch
from zsl_runtime.bundle.class_bank import ClassBank, ClassEntry
from zsl_runtime.bundle.manifest import ClassInfo, FewShotCalibration, Manifest
from zsl_runtime.classes.text_encoders import TextEncoderLoader, load_verified_encoder
from zsl_runtime.errors import InputError
from zsl_runtime.inference.pipeline import Pipeline, ScoredBatch
from zsl_runtime.preprocessing.descriptions import SOURCE_KIND_NAMES, encode_descriptions
from zsl_runtime.readers.class_descriptions import RawDescriptions
from zsl_runtime.utils.names import NameIndex, format_suggestion

log = logging.getLogger(__name__)
# The values of `DescriptionSource.kind` that accept each `RawDescriptions.kind`.
_COMPATIBLE_SOURCE_KINDS = {
    "attributes": ("attributes",),
    "vectors": ("vectors", "attributes"),
    "articles": ("tfidf", "text"),
    "texts": ("text", "tfidf"),
    "names": (),
}


def check_editable(manifest: Manifest) -> None:
    """Raise InputError if a change of classes would invalidate the model's calibration."""
    if manifest.calibration.gate == "softmax":
        raise InputError(
            "This model uses softmax stacking, whose γ is valid only for its current classes. "
            "To change classes, train it again with the default gate, `--set gate=raw`."
        )


def wrap_description(name: str, value: object) -> RawDescriptions:
    """Wrap one class's in-memory description: a mapping, a vector, a text or None for its name."""
    location = f"Class {name!r}"
    if value is None or isinstance(value, str):
        return RawDescriptions("names" if value is None else "texts", location, [name], [value])
    is_mapping = hasattr(value, "items")  # a pandas row is not a Mapping
    return RawDescriptions("attributes" if is_mapping else "vectors", location, [name], [value])


def match_sources(
    manifest: Manifest, raw_descriptions: Sequence[RawDescriptions]
) -> list[Sequence[object]]:
    """Return the values for each of `manifest.sources`, from the next compatible descriptions.

    Unused descriptions take precedence; otherwise, one is used again.

    Raises:
        InputError: A source has no compatible descriptions, or some descriptions stay unused.
    """
    unused = list(raw_descriptions)
    source_values: list[Sequence[object]] = []
    for source in manifest.sources:
        if source.kind == "names":
            source_values.append(raw_descriptions[0].names)
            continue
        compatible = [
            raw
            for raw in (*unused, *raw_descriptions)
            if source.kind in _COMPATIBLE_SOURCE_KINDS[raw.kind]
        ]
        if not compatible:
            kind_names = dict.fromkeys(SOURCE_KIND_NAMES[other.kind] for other in manifest.sources)
            raise InputError(
                f"{raw_descriptions[0].location}: this model needs {' and '.join(kind_names)} "
                "for each class."
            )
        source_values.append(compatible[0].values)
        unused = [raw for raw in unused if raw is not compatible[0]]
    for raw in unused:
        if raw.kind != "names":
            raise InputError(f"{raw.location}: this model has no use for these {raw.kind}.")
    return source_values


def add_described_classes(
    pipeline: Pipeline,
    names: Sequence[str],
    source_values: Sequence[Sequence[object]],
    *,
    overwrite: bool,
    reset_unchanged: bool = False,
    text_encoder: TextEncoderLoader | None = None,
) -> ClassBank:
    """Return the pipeline's bank with the classes in `names` added or updated.

    Args:
        pipeline: Holds the current bank and the head.
        names: The classes' names, without duplicates.
        source_values: For each description source, a value for each name.
        overwrite: Allow a different description for a class that has one.
        reset_unchanged: Undo the adaptation of a class even if its description is the same.
        text_encoder: Replaces the bundle's pretrained text encoder, which it may lack.
    """
    bank = pipeline.bank
    NameIndex(names, "class")  # raises on duplicates
    get_text_encoder = pipeline.head.get_text_encoder
    if text_encoder is not None:
        get_text_encoder = partial(load_verified_encoder, text_encoder, pipeline)
    descriptions = np.hstack(
        [
            encode_descriptions(source, names, values, get_text_encoder)
            for source, values in zip(pipeline.manifest.sources, source_values, strict=True)
        ]
    )
    class_rows = pipeline.head.entry(descriptions)
    changed_entries = []
    for name, description, rows in zip(names, descriptions, class_rows, strict=True):
        index = bank.index.get(name)
        if index is None:
            info = ClassInfo(name=name.strip(), seen=False)
            changed_entries.append(ClassEntry(info, description, rows))
            continue
        entry = bank.classes[index]
        is_unchanged = np.allclose(entry.description, description, atol=1e-6)
        if entry.info.described and is_unchanged and not reset_unchanged:
            continue  # a table may list the existing classes beside the new ones
        if entry.info.described and not overwrite:
            raise InputError(
                f"The class {entry.info.name!r} exists, with another description. To overwrite "
                "it, pass --replace (in Python: replace=True)."
            )
        changed_entries.append(_replace_description(pipeline, entry, description, rows))
    warn_about_duplicates(bank.classes, changed_entries)
    return bank.upsert_classes(changed_entries)


def _replace_description(
    pipeline: Pipeline, entry: ClassEntry, description: np.ndarray, rows: np.ndarray
) -> ClassEntry:
    if entry.info.seen:  # its rows come from its samples, so they do not change
        return ClassEntry(entry.info, description, entry.rows, entry.example_mean)
    updated = ClassEntry(replace(entry.info, described=True, score_bias=0.0), description, rows)
    if entry.example_mean is None:
        return updated
    return _apply_examples(pipeline, [updated], [entry.example_mean], [entry.info.example_count])[0]


def warn_about_duplicates(
    existing_entries: Sequence[ClassEntry], changed_entries: Sequence[ClassEntry]
) -> None:
    """Warn about each changed class whose description or first bank row equals another class's."""
    changed_names = {entry.info.name for entry in changed_entries}
    entries = [entry for entry in existing_entries if entry.info.name not in changed_names]
    entries += changed_entries
    descriptions = [entry.description for entry in entries]
    first_rows = [entry.rows[0].round(4) + 0 for entry in entries]  # + 0 turns -0.0 into 0.0
    duplicates: dict[str, str] = {}
    for keys in (descriptions, first_rows):
        first_names: dict[bytes, str] = {}
        for entry, key in zip(entries, keys, strict=True):
            first_name = first_names.setdefault(key.tobytes(), entry.info.name)
            if first_name != entry.info.name and entry.info.name in changed_names:
                duplicates[entry.info.name] = first_name
    for name, first_name in duplicates.items():
        log.warning("%r is indistinguishable from %r. Describe how they differ.", name, first_name)


class FewShotParameters(NamedTuple):
    """The fields of `FewShotCalibration`, with one value for each class."""

    weights: np.ndarray
    score_biases: np.ndarray
    undescribed_score_biases: np.ndarray


def interpolate_few_shot(
    table: Sequence[FewShotCalibration], example_counts: ArrayLike
) -> FewShotParameters:
    """Interpolate `table` at `example_counts`, linearly in the logarithm of the count."""
    log_counts = np.log(np.asarray(example_counts))
    table_log_counts = np.log([row.example_count for row in table])

    def interpolate_column(values: list[float]) -> np.ndarray:
        return np.interp(log_counts, table_log_counts, values)

    return FewShotParameters(
        weights=interpolate_column([row.weight for row in table]),
        score_biases=interpolate_column([row.score_bias for row in table]),
        undescribed_score_biases=interpolate_column([row.undescribed_score_bias for row in table]),
    )


def blend_examples(
    pipeline: Pipeline,
    entries: Sequence[ClassEntry],
    example_means: ArrayLike,
    example_counts: ArrayLike,
) -> list[ClassEntry]:
    """Return `entries` with rows that blend their descriptions with their examples.

    Args:
        pipeline: Holds the head and the few-shot calibration.
        entries: The classes to update. Their `example_mean` and `example_count` do not change.
        example_means: The mean embedding of each class's examples, (classes, embedding_dim).
        example_counts: Each class's number of examples, which may be fractional.
    """
    is_described = np.array([entry.info.described for entry in entries])
    few_shot = interpolate_few_shot(pipeline.manifest.calibration.few_shot, example_counts)
    weights = np.where(is_described, few_shot.weights, 1)
    score_biases = np.where(is_described, few_shot.score_biases, few_shot.undescribed_score_biases)
    described_rows = pipeline.head.entry(np.stack([entry.description for entry in entries]))
    blended_rows = pipeline.head.teach(described_rows, np.array(example_means), weights)
    return [
        ClassEntry(
            replace(entry.info, score_bias=bias), entry.description, rows, entry.example_mean
        )
        for entry, rows, bias in zip(entries, blended_rows, score_biases.tolist(), strict=True)
    ]


def _apply_examples(
    pipeline: Pipeline,
    entries: Sequence[ClassEntry],
    example_means: list[np.ndarray],
    example_counts: list[int],
) -> list[ClassEntry]:
    """Blend the examples, and store their means and counts so that later examples accumulate."""
    blended_entries = blend_examples(pipeline, entries, example_means, example_counts)
    return [
        ClassEntry(replace(entry.info, example_count=count), entry.description, entry.rows, mean)
        for entry, mean, count in zip(blended_entries, example_means, example_counts, strict=True)
    ]


def _get_or_create_entry(bank: ClassBank, name: str, embedding_dim: int) -> ClassEntry:
    """Return the class called `name`, or a new one that has no description and no rows."""
    index = bank.index.get(name)
    if index is not None:
        return bank.classes[index]
    suggestion = format_suggestion(name, bank.names)
    log.warning("%r is a new class, from its examples alone.%s", name, suggestion)
    return ClassEntry(
        info=ClassInfo(name=name, seen=False, described=False),
        description=np.zeros_like(bank.classes[0].description),
        rows=np.empty((0, embedding_dim), np.float32),
    )


class Examples(NamedTuple):
    """Few-shot examples.

    Attributes:
        embeddings: (examples, embedding_dim).
        signals: (examples, 2).
        fingerprints: The hash of each decoded example, equal for a path, its bytes and its image.
    """

    embeddings: np.ndarray
    signals: np.ndarray
    fingerprints: Sequence[int]


def _record_fingerprints(
    entry: ClassEntry, indices_by_fingerprint: dict[int, int]
) -> tuple[ClassEntry, list[int]]:
    """Return `entry` with the fingerprints added, and the indices of those that it lacked."""
    previous = set(entry.info.example_fingerprints or ())
    new_indices = [
        index
        for fingerprint, index in indices_by_fingerprint.items()
        if fingerprint not in previous
    ]
    info = replace(entry.info, example_fingerprints=sorted(previous.union(indices_by_fingerprint)))
    return ClassEntry(info, entry.description, entry.rows, entry.example_mean), new_indices


def _accumulate_examples(entry: ClassEntry, embeddings: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the mean and the count of the examples of `entry` together with `embeddings`."""
    embeddings = np.unique(embeddings, axis=0)  # a duplicate adds no information
    previous_count = entry.info.example_count
    previous_sum: np.ndarray | int = 0
    if entry.example_mean is not None:
        previous_sum = entry.example_mean * previous_count
        if previous_count == 1:  # the mean is the example, which format 1 has no fingerprint of
            is_duplicate = np.isclose(embeddings, entry.example_mean, atol=1e-5).all(axis=1)
            embeddings = embeddings[~is_duplicate]
    count = previous_count + len(embeddings)
    return (previous_sum + embeddings.sum(axis=0)) / np.float32(count), count


def _append_example_rows(
    pipeline: Pipeline, entry: ClassEntry, embeddings: np.ndarray
) -> ClassEntry:
    """Return a seen class with more rows, from `embeddings` alone. Its other rows stay.

    Raises:
        InputError: The method scores seen classes by a classifier, for which a mean is no row.
    """
    head = pipeline.head
    mean = embeddings.mean(axis=0, keepdims=True)
    (rows,) = head.teach(head.entry(entry.description[None]), mean, np.ones(1))
    seen_scores, unseen_scores = (
        head.score(
            mean, ClassBank([ClassEntry(replace(entry.info, seen=seen), entry.description, rows)])
        )
        for seen in (True, False)
    )
    if not np.allclose(seen_scores, unseen_scores):
        raise InputError(
            f"The model was trained on samples of {entry.info.name!r}, and the method "
            f"{pipeline.manifest.method!r} cannot add examples to such a class. Remove its "
            "examples, or train again with them."
        )
    total_mean, count = _accumulate_examples(entry, embeddings)
    info = replace(entry.info, example_count=count)
    return ClassEntry(info, entry.description, np.vstack([entry.rows, rows]), total_mean)


def add_examples(pipeline: Pipeline, labels: Sequence[str], examples: Examples) -> Pipeline:
    """Return `pipeline` with examples added to its bank. An unlisted label becomes a new class.

    An unseen class's examples are blended with its description. A seen class gains a row for
    them, so that it matches both its training samples and the examples.
    """
    names, name_indices = np.unique(labels, return_inverse=True)
    NameIndex(names.tolist(), "label")  # raises on two spellings of one name
    seen_entries = []
    unseen_entries = []
    example_means = []
    example_counts = []
    holds_samples = pipeline.manifest.holds_samples
    for name_index, name in enumerate(names.tolist()):
        entry = _get_or_create_entry(pipeline.bank, name, examples.embeddings.shape[1])
        indices = np.flatnonzero(name_indices == name_index).tolist()
        entry, new_indices = _record_fingerprints(
            entry, {examples.fingerprints[index]: index for index in indices}
        )
        embeddings = examples.embeddings[new_indices]
        if not entry.info.seen:
            mean, count = _accumulate_examples(entry, embeddings)
            unseen_entries.append(entry)
            example_means.append(mean)
            example_counts.append(count)
        elif new_indices:
            seen_entries.append(_append_example_rows(pipeline, entry, embeddings))
            holds_samples |= len(new_indices) == 1
    if unseen_entries:
        unseen_entries = _apply_examples(pipeline, unseen_entries, example_means, example_counts)
    bank = pipeline.bank.upsert_classes(seen_entries + unseen_entries)
    pipeline = pipeline.replace_bank(bank).replace_manifest(holds_samples=holds_samples)
    for name_index, name in enumerate(names.tolist()):
        if bank.seen[bank.index[name]]:
            _warn_if_unrecognized(pipeline, name, examples, name_indices == name_index)
    return pipeline


def _warn_if_unrecognized(
    pipeline: Pipeline, name: str, examples: Examples, is_example: np.ndarray
) -> None:
    """Warn if most examples of `name` miss their label: rows affect no gate or OOD detector."""
    embedded = EmbeddedBatch(examples.embeddings[is_example], examples.signals[is_example], {})
    scores = pipeline.head.score(embedded.embeddings, pipeline.bank)
    decisions = pipeline.decide(ScoredBatch(embedded, scores))
    is_missed = decisions.unknown | (decisions.nearest != pipeline.bank.index[name])
    if is_missed.mean() > 0.5:
        log.warning(
            "%d of the %d examples of %r are still unknown or mislabelled. Train again with them.",
            is_missed.sum(),
            len(is_missed),
            name,
        )


def remove_classes(bank: ClassBank, names: Sequence[str]) -> ClassBank:
    """Return `bank` without `names`, or raise InputError if one is unlisted or none would stay."""
    removed_indices = {bank.index[name] for name in names}
    if len(removed_indices) == len(bank.classes):
        raise InputError("That would remove every class. Add the new ones first.")
    return ClassBank(
        [entry for index, entry in enumerate(bank.classes) if index not in removed_indices]
    )
