"""Reading and writing `.zsl` files: one zip of a manifest, ONNX graphs and `.npy` arrays."""

import hashlib
import io
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np

from zsl_runtime.bundle.class_bank import ClassBank
from zsl_runtime.bundle.graph_validation import validate_graph
from zsl_runtime.bundle.manifest import FORMAT_VERSION, Manifest
from zsl_runtime.errors import BundleError
from zsl_runtime.utils.files import PathLike, atomic_output

MAX_BUNDLE_BYTES = 4 << 30
MAX_MANIFEST_BYTES = 64 << 20
_SIZE_LIMIT_TEXT = "the limit of 4 GiB (manifest: 64 MiB)"
_MAX_MEMBER_COUNT = 32
_MAX_COMPRESSION_RATIO = 2000  # deflate cannot exceed about 1,030
_ARRAY_SPECS = {  # dtype and ndim
    "descriptions": ("float32", 2),
    "bank": ("float32", 2),
    "owners": ("int64", 1),
    "example_means": ("float32", 2),
    "fingerprints": ("uint64", 1),
}
_HEAD_GRAPHS = ("embed.onnx", "entry.onnx", "score.onnx", "teach.onnx")
TEXT_ENCODER_FILES = frozenset({"text_encoder.onnx", "tokenizer.json"})


@dataclass(frozen=True)
class Bundle:
    """A bundle in memory.

    Attributes:
        manifest: Its `classes` and `checksums` are recomputed on saving.
        bank: The classes.
        files: The graphs, the tokeniser and the self-test, by member name.
        fingerprints: The uint64 hashes of the training samples.
        location: Names the bundle in messages.
    """

    manifest: Manifest
    bank: ClassBank
    files: dict[str, bytes]
    fingerprints: np.ndarray
    location: str = "The bundle"

    @property
    def has_text_encoder(self) -> bool:
        """Whether the bundle holds a pretrained text encoder."""
        return self.files.keys() >= TEXT_ENCODER_FILES

    def remove_text_encoder(self) -> "Bundle":
        """Return a copy without the pretrained text encoder. Its predictions are the same."""
        files = {name: self.files[name] for name in self.files if name not in TEXT_ENCODER_FILES}
        return replace(self, files=files)

    def replace_manifest(self, **changes: object) -> "Bundle":
        """Return a copy whose manifest has the field values in `changes`."""
        return replace(self, manifest=msgspec.structs.replace(self.manifest, **changes))

    def save(self, path: PathLike) -> None:
        """Write the bundle atomically, or raise BundleError if it exceeds a size limit."""
        members = dict(self.files)
        for name, array in (self.bank.to_arrays() | {"fingerprints": self.fingerprints}).items():
            members[f"{name}.npy"] = serialize_array(array)
        manifest = msgspec.structs.replace(
            self.manifest,
            classes=[entry.info for entry in self.bank.classes],
            checksums={name: _compute_checksum(content) for name, content in members.items()},
        )
        manifest = msgspec.structs.replace(manifest, format=manifest.required_format)
        manifest_json = msgspec.json.format(msgspec.json.encode(manifest), indent=1)
        msgspec.json.decode(manifest_json, type=Manifest)  # encoding checks no constraints
        members = {
            "manifest.json": manifest_json,
            "manifest.sha256": _compute_checksum(manifest_json).encode(),
        } | members
        total_bytes = sum(map(len, members.values()))
        if len(manifest_json) > MAX_MANIFEST_BYTES or total_bytes > MAX_BUNDLE_BYTES:
            raise BundleError(f"{path}: its size exceeds {_SIZE_LIMIT_TEXT}.")
        with atomic_output(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
            for name, content in members.items():
                # Encoders hardly compress, and inflating one would double the start-up time.
                compression = zipfile.ZIP_STORED if "encoder" in name else zipfile.ZIP_DEFLATED
                archive.writestr(zipfile.ZipInfo(name), content, compression, compresslevel=1)

    @classmethod
    def load(cls, path: PathLike) -> "Bundle":
        """Read and validate a bundle, without running any of its graphs.

        Raises:
            BundleError: The file is unreadable, damaged or of a later format.
        """
        if Path(path).is_dir():
            raise BundleError(
                f"{path} is a directory, not a bundle. Run `zsl export` on a run first."
            )
        try:
            with zipfile.ZipFile(path) as archive:
                return _read_bundle(archive, str(path))
        except (FileNotFoundError, PermissionError) as error:
            raise BundleError(f"{path}: {error.strerror}.") from error
        except BundleError:
            raise
        except Exception as error:  # the errors of zipfile, zlib and numpy share no base class
            raise BundleError(
                f"{path} is damaged, or not a zsl bundle: {error}. Copy or export it again."
            ) from error


def check_format(manifest_json: bytes, location: str) -> None:
    """Raise BundleError if the JSON has a later format. Call it before validating other keys."""
    version = msgspec.json.decode(manifest_json)["format"]
    if version > FORMAT_VERSION:
        raise BundleError(
            f"{location} has format {version}, but this zsl reads up to {FORMAT_VERSION}. "
            "Upgrade zsl."
        )


def serialize_array(array: np.ndarray) -> bytes:
    """Return `array` as `.npy` bytes in C order."""
    buffer = io.BytesIO()
    np.save(buffer, np.ascontiguousarray(array), allow_pickle=False)
    return buffer.getvalue()


def deserialize_array(content: bytes) -> np.ndarray:
    """Read `.npy` bytes without allocating the size that their header declares."""
    buffer = io.BytesIO(content)
    np.lib.format.read_magic(buffer)
    shape, _, dtype = np.lib.format.read_array_header_1_0(buffer)
    return np.frombuffer(content, dtype, offset=buffer.tell()).reshape(shape)


def _compute_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _read_bundle(archive: zipfile.ZipFile, location: str) -> Bundle:
    _check_archive_limits(archive, location)
    check_format(_read_member(archive, "manifest.json"), location)
    manifest_checksum = _read_member(archive, "manifest.sha256").decode()
    manifest_json = _read_member(archive, "manifest.json", manifest_checksum)
    manifest = msgspec.json.decode(manifest_json, type=Manifest)
    files = {
        name: _read_member(archive, name, checksum) for name, checksum in manifest.checksums.items()
    }
    _validate_files(files, manifest)
    arrays = {name: deserialize_array(files.pop(f"{name}.npy")) for name in _ARRAY_SPECS}
    _validate_arrays(arrays, manifest)
    return Bundle(
        manifest=manifest,
        bank=ClassBank.from_arrays(manifest.classes, arrays),
        files=files,
        fingerprints=arrays["fingerprints"],
        location=location,
    )


def _check_archive_limits(archive: zipfile.ZipFile, location: str) -> None:
    """Refuse a decompression bomb from the zip's central directory, before reading any member."""
    infos = archive.infolist()
    if len(infos) > _MAX_MEMBER_COUNT or len(set(archive.namelist())) != len(infos):
        raise ValueError("it has too many members, or duplicate member names")
    if (
        sum(info.file_size for info in infos) > MAX_BUNDLE_BYTES
        or archive.getinfo("manifest.json").file_size > MAX_MANIFEST_BYTES
        or any(info.file_size > _MAX_COMPRESSION_RATIO * (info.compress_size + 1) for info in infos)
    ):
        raise BundleError(f"{location}: its uncompressed size exceeds {_SIZE_LIMIT_TEXT}.")
    if {info.compress_type for info in infos} - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
        raise ValueError("it uses an unsupported compression method")


def _read_member(archive: zipfile.ZipFile, name: str, checksum: str | None = None) -> bytes:
    with archive.open(name) as member:
        content = member.read(archive.getinfo(name).file_size)
    if checksum is not None and _compute_checksum(content) != checksum:
        raise ValueError(f"{name} has been altered")
    return content


def _validate_files(files: dict[str, bytes], manifest: Manifest) -> None:
    required_names = list(_HEAD_GRAPHS)
    if manifest.input.has_encoder:
        required_names.append("encoder.onnx")
    if manifest.input.supports_gpu:
        required_names.append("self_test.npy")
    required_names.extend(f"{name}.npy" for name in _ARRAY_SPECS)
    for name in required_names:
        if name not in files:
            raise ValueError(f"{name} is missing")
    for name, content in files.items():
        if name.endswith(".onnx"):
            validate_graph(content)


def _validate_arrays(arrays: dict[str, np.ndarray], manifest: Manifest) -> None:
    for name, array in arrays.items():
        if (array.dtype.name, array.ndim) != _ARRAY_SPECS[name] or not np.isfinite(array).all():
            raise ValueError(f"{name}.npy has the wrong type, shape or values")
    if arrays["descriptions"].shape[1] != sum(source.dim for source in manifest.sources):
        raise ValueError("the dimension of descriptions.npy does not match the manifest's sources")
