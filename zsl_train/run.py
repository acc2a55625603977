"""A trained run and its directory: `run.json` and one safetensors file.

The directory holds everything that `export` needs except the training images.
"""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from zsl_runtime.bundle.archive import check_format
from zsl_runtime.bundle.class_bank import ClassBank, ClassEntry
from zsl_runtime.bundle.manifest import ClassInfo, Manifest
from zsl_runtime.bundle.run_directory import RUN_RECORD_NAME, lock_run_directory
from zsl_runtime.bundle.stored import StoredStruct
from zsl_runtime.classes.editing import match_sources
from zsl_runtime.errors import BundleError, InputError
from zsl_runtime.preprocessing.descriptions import encode_descriptions
from zsl_runtime.readers.options import DEFAULT_READ_OPTIONS, ReadOptions
from zsl_runtime.readers.sample_ref import Box, SampleRef
from zsl_runtime.utils.files import LOCK_SUFFIX, PathLike, remove_temporary_files, write_atomically
from zsl_runtime.utils.names import NameIndex, compute_sort_key
from zsl_train.core.head import Head
from zsl_train.core.scoring import build_bank_rows
from zsl_train.core.tensor_module import add_prefix, select_by_prefix
from zsl_train.data.descriptions import ClassesInput, create_text_encoder_loader, read_descriptions
from zsl_train.data.splits import Fold
from zsl_train.encoders.artifact import EncoderArtifact
from zsl_train.encoders.image import EncoderSpec
from zsl_train.methods import get_method

_CHECKSUM_PREFIX_LENGTH = 16  # hexadecimal digits in the name of the safetensors file
_TENSOR_NAME_PATTERN = rf"zsl-[0-9a-f]{{{_CHECKSUM_PREFIX_LENGTH}}}\.safetensors"
_MAX_READ_ATTEMPTS = 10
_BOXES_FORMAT = 2
_FOLD_KEYS = {  # the stored key of each field of `Fold`
    "train_indices": "fit",
    "validation_indices": "held",
    "seen_classes": "seen_classes",
    "unseen_classes": "unseen_classes",
}
_ENCODER_PREFIX = "method.encoder/"  # within a head's keys; "/" stands for "." after it


class RunRecord(StoredStruct, frozen=True):
    """The content of `run.json`.

    Attributes:
        settings: The method's config in the final fit.
        encoder_key: `ImageEncoder.compute_key` of the pretrained encoder.
        paths: The absolute paths of the training images.
        boxes: Each training image's box or None, if any is a region. It needs format 2.
        tensors_checksum: The SHA-256 of the safetensors file, whose name contains its prefix.
    """

    format: int
    manifest: Manifest
    settings: dict[str, Any]
    seed: int
    encoder: EncoderSpec | None = None
    encoder_key: str = ""
    text_encoder: str | None = None
    paths: list[str] = []
    boxes: list[Box | None] | msgspec.UnsetType = msgspec.UNSET
    tensors_checksum: str = msgspec.field(default="", name="tensors")


def list_boxes(refs: Sequence[SampleRef]) -> list[Box | None] | msgspec.UnsetType:
    """Return `RunRecord.boxes` for the training images."""
    return [ref.box for ref in refs] if any(ref.box for ref in refs) else msgspec.UNSET


@dataclass(frozen=True)
class Run:
    """A trained model.

    Attributes:
        record: The content of `run.json`.
        head: The head that was fitted on all samples.
        descriptions: (classes, description_dim), in the manifest's class order.
        labels: The class index of each training sample.
        fingerprints: The uint64 hash of each training sample.
        parity_features: The features of a few samples, on which an export is checked.
        folds: The validation folds of an image run, so that `export` can validate again.
        fold_heads: Each fold's head, in an image run of an iterative method.
        encoder_weights: The encoder weights that the final fit tuned, if any.
        fold_encoder_weights: The encoder weights that each fold tuned.
        unreadable: The error message of each skipped image. It is not saved.
        seconds: The duration of the search and the fit. It is not saved.
    """

    record: RunRecord
    head: Head
    descriptions: Tensor
    labels: np.ndarray
    fingerprints: np.ndarray
    parity_features: Tensor
    folds: list[Fold] = field(default_factory=list)
    fold_heads: list[Head] = field(default_factory=list)
    encoder_weights: Mapping[str, Tensor] = field(default_factory=dict)
    fold_encoder_weights: list[Mapping[str, Tensor]] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def manifest(self) -> Manifest:
        """The manifest from which a bundle's is derived."""
        return self.record.manifest

    @property
    def encoder(self) -> EncoderArtifact | None:
        """The image encoder as it was trained, or None if the samples are not images."""
        if self.record.encoder is None:
            return None
        return EncoderArtifact(
            spec=self.record.encoder,
            pretrained_key=self.record.encoder_key,
            weights=self.encoder_weights,
            fold_weights=self.fold_encoder_weights,
        )

    def replace_manifest(self, **fields: object) -> "Run":
        """Return a copy whose manifest has new values of `fields`."""
        manifest = msgspec.structs.replace(self.manifest, **fields)
        return replace(self, record=msgspec.structs.replace(self.record, manifest=manifest))

    def _get_fit_order(self) -> tuple[list[int], list[int]]:
        """Return the seen and the unseen class indices, in the order that methods are fitted in."""
        classes = self.manifest.classes
        order = sorted(range(len(classes)), key=lambda index: compute_sort_key(classes[index].name))
        seen_classes = [index for index in order if classes[index].seen]
        unseen_classes = [index for index in order if not classes[index].seen]
        return seen_classes, unseen_classes

    def build_bank(self) -> ClassBank:
        """Return every class's description and bank rows, in the manifest's class order."""
        seen_classes, unseen_classes = self._get_fit_order()
        rows, class_indices = build_bank_rows(
            self.head.method, self.descriptions[seen_classes], self.descriptions[unseen_classes]
        )
        row_groups = rows.cpu().split(class_indices.bincount().tolist())
        rows_by_class = dict(zip(seen_classes + unseen_classes, row_groups, strict=True))
        descriptions = self.descriptions.cpu().numpy()
        return ClassBank(
            [
                ClassEntry(info, descriptions[index], rows_by_class[index].numpy())
                for index, info in enumerate(self.manifest.classes)
            ]
        )

    def add_classes(
        self, classes: ClassesInput, options: ReadOptions = DEFAULT_READ_OPTIONS
    ) -> "Run":
        """Return a copy with more unseen classes. Transfer increment also updates its regressor.

        Raises:
            InputError: The run has one of `classes` with another description, or a softmax gate.
        """
        raw_descriptions = read_descriptions(classes, options, self.manifest.sources)
        manifest = self.manifest
        if manifest.calibration.gate == "softmax":
            raise InputError("This run uses softmax stacking, whose γ holds only for its classes.")
        names = raw_descriptions[0].names
        load_text_encoder = create_text_encoder_loader(self.record.text_encoder)
        source_values = match_sources(manifest, raw_descriptions)
        blocks = [
            encode_descriptions(source, names, values, load_text_encoder)
            for source, values in zip(manifest.sources, source_values, strict=True)
        ]
        descriptions = torch.from_numpy(np.hstack(blocks))
        new_indices = self._find_new_classes(names, descriptions)
        new_classes = [ClassInfo(name=names[index], seen=False) for index in new_indices]
        run = replace(
            self.replace_manifest(classes=manifest.classes + new_classes),
            descriptions=torch.cat([self.descriptions, descriptions[new_indices]]),
        )
        _, unseen_classes = run._get_fit_order()
        method = self.head.method.update_unseen_classes(run.descriptions[unseen_classes])
        head = Head(method, self.head.ood_detector, self.head.gate, self.head.exemplar_map)
        return replace(run, head=head)

    def _find_new_classes(self, names: list[str], descriptions: Tensor) -> list[int]:
        """Return the indices of the `names` that this run lacks. The others must be unchanged."""
        name_index = NameIndex([info.name for info in self.manifest.classes], "class")
        new_indices = []
        for index, (name, description) in enumerate(zip(names, descriptions, strict=True)):
            class_index = name_index.get(name)
            if class_index is None:
                new_indices.append(index)
            elif not torch.allclose(description, self.descriptions[class_index], atol=1e-6):
                raise InputError(
                    f"The run has the class {name!r} already, with another description."
                )
        return new_indices

    def save(self, directory: PathLike) -> None:
        """Write the run to `directory`. If this is interrupted, an earlier run there is intact.

        Raises:
            InputError: Another job is writing `directory`, or its `run.json` is not a run's.
        """
        with lock_run_directory(directory):
            content = safetensors.torch.save(self._collect_tensors())
            checksum = hashlib.sha256(content).hexdigest()
            version = self.manifest.required_format
            record = msgspec.structs.replace(
                self.replace_manifest(format=version).record,
                format=max(version, _BOXES_FORMAT) if self.record.boxes else version,
                tensors_checksum=checksum,
            )
            record_json = msgspec.json.format(msgspec.json.encode(record), indent=1)
            _write_files(
                Path(directory), record_json, _get_tensor_path(directory, checksum), content
            )

    def _collect_tensors(self) -> dict[str, Tensor]:
        """Return unshared CPU copies of all tensors, by their stored keys."""
        arrays = {"labels": self.labels, "fingerprints": self.fingerprints.view(np.int64)}
        for index, fold in enumerate(self.folds):
            for name, array in vars(fold).items():
                arrays[f"fold{index}.{_FOLD_KEYS[name]}"] = array
        tensors = {key: torch.tensor(array) for key, array in arrays.items()}
        tensors |= {"descriptions": self.descriptions, "probe": self.parity_features}
        tensors |= _store_head(self.head, self.encoder_weights, "head.")
        for index, head in enumerate(self.fold_heads):
            tensors |= _store_head(head, self.fold_encoder_weights[index], f"head{index}.")
        return {key: tensor.cpu().contiguous().clone() for key, tensor in tensors.items()}

    @classmethod
    def load(cls, directory: PathLike) -> "Run":
        """Read the run in `directory`, or raise BundleError if it is missing or corrupt."""
        if not Path(directory, RUN_RECORD_NAME).is_file():
            raise BundleError(
                f"{directory} is not a run directory: it has no {RUN_RECORD_NAME}. Run `zsl train`."
            )
        try:
            record, content = _read_current_files(directory)
            if hashlib.sha256(content).hexdigest() != record.tensors_checksum:
                raise ValueError("its tensors have been altered")
            method_type = get_method(record.manifest.method)
            config = msgspec.convert(record.settings, method_type.config_type)
        except (OSError, ValueError, KeyError, TypeError, msgspec.DecodeError) as error:
            raise BundleError(f"The run in {directory} cannot be opened: {error}") from error
        tensors = safetensors.torch.load(content)
        states = [select_by_prefix(tensors, "head."), *_select_numbered_groups(tensors, "head")]
        encoder_weights = [_pop_encoder_weights(state) for state in states]
        sources = record.manifest.sources
        heads = [Head.from_stored(method_type, config, sources, state) for state in states]
        folds = [
            Fold(**{name: state[key].numpy() for name, key in _FOLD_KEYS.items()})
            for state in _select_numbered_groups(tensors, "fold")
        ]
        return cls(
            record=record,
            head=heads[0],
            descriptions=tensors["descriptions"],
            labels=tensors["labels"].numpy(),
            fingerprints=tensors["fingerprints"].numpy().view(np.uint64),
            parity_features=tensors["probe"],
            folds=folds,
            fold_heads=heads[1:],
            encoder_weights=encoder_weights[0],
            fold_encoder_weights=encoder_weights[1:],
        )


def _get_tensor_path(directory: PathLike, checksum: str) -> Path:
    return Path(directory, f"zsl-{checksum[:_CHECKSUM_PREFIX_LENGTH]}.safetensors")


def _write_files(directory: Path, record_json: bytes, tensor_path: Path, content: bytes) -> None:
    """Replace the run in the locked `directory`, and delete what earlier saves left there."""
    remove_temporary_files(directory, _TENSOR_NAME_PATTERN)
    # Oldest first: a later tensor file is that of a killed save.
    previous_paths = sorted(_find_files(directory, _TENSOR_NAME_PATTERN), key=os.path.getmtime)
    record_path = directory / RUN_RECORD_NAME
    permission_source = previous_paths[0] if previous_paths else record_path
    # The tensors get a new file name, so replacing `run.json` is the only commit point.
    write_atomically(tensor_path, content, permission_source=permission_source)
    write_atomically(record_path, record_json)
    lock_paths = _find_files(directory, rf"\.{_TENSOR_NAME_PATTERN}{re.escape(LOCK_SUFFIX)}")
    for path in previous_paths + lock_paths:
        if path != tensor_path:
            path.unlink(missing_ok=True)


def _find_files(directory: Path, name_pattern: str) -> list[Path]:
    paths = directory.iterdir()
    return [path for path in paths if re.fullmatch(name_pattern, path.name) and path.is_file()]


def _read_files(directory: PathLike) -> tuple[RunRecord, bytes]:
    record_json = Path(directory, RUN_RECORD_NAME).read_bytes()
    check_format(record_json, str(directory))
    record = msgspec.json.decode(record_json, type=RunRecord)
    return record, _get_tensor_path(directory, record.tensors_checksum).read_bytes()


def _read_current_files(directory: PathLike) -> tuple[RunRecord, bytes]:
    """Read the record and its tensors, again if a concurrent save deletes them in between."""
    for _ in range(_MAX_READ_ATTEMPTS - 1):
        with suppress(FileNotFoundError):
            return _read_files(directory)
    return _read_files(directory)


def _select_numbered_groups(tensors: Mapping[str, Tensor], prefix: str) -> list[dict[str, Tensor]]:
    """Return the tensors under each of "{prefix}0.", "{prefix}1." and so on."""
    group_names = {key.split(".")[0] for key in tensors if key.startswith(prefix)} - {prefix}
    return [select_by_prefix(tensors, f"{prefix}{index}.") for index in range(len(group_names))]


def _store_head(
    head: Head, encoder_weights: Mapping[str, Tensor], prefix: str
) -> dict[str, Tensor]:
    """Return a head and the encoder weights that were tuned with it, by their stored keys."""
    weights = {name.replace(".", "/"): weight for name, weight in encoder_weights.items()}
    return add_prefix(head.to_stored() | add_prefix(weights, _ENCODER_PREFIX), prefix)


def _pop_encoder_weights(stored: dict[str, Tensor]) -> Mapping[str, Tensor]:
    """Remove the encoder's weights from a head's `stored` tensors, and return them by name."""
    keys = select_by_prefix(stored, _ENCODER_PREFIX)
    return {key.replace("/", "."): stored.pop(_ENCODER_PREFIX + key) for key in keys}
