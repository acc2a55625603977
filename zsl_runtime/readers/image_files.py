"""Listing of the image files in a directory tree."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from zsl_runtime.errors import InputError
from zsl_runtime.utils.names import format_names

log = logging.getLogger(__name__)

IMAGE_SUFFIXES = {
    ".avif",
    ".bmp",
    ".gif",
    ".heic",
    ".heif",
    ".jfif",
    ".jpe",
    ".jpeg",
    ".jpg",
    ".pbm",
    ".pgm",
    ".png",
    ".pnm",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
}
VIDEO_SUFFIXES = {
    *(".3gp", ".asf", ".avi", ".dv", ".flv", ".h264", ".h265", ".hevc", ".ivf", ".m2ts", ".m4v"),
    *(".mjpeg", ".mjpg", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts"),
    *(".webm", ".wmv", ".y4m"),
}
# These have a TIFF signature, but their first page is a thumbnail.
_CAMERA_RAW_SUFFIXES = {".3fr", ".arw", ".cr2", ".dng", ".erf", ".nef", ".nrw", ".pef", ".srw"}
_IMAGE_SIGNATURE_PATTERN = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|II[*+]\0|MM\0[*+]|RIFF....WEBP|BM.{12}[\x0c(48@l|]\0\0\0"
    rb"|P[1-6]\s+(#|\d+\s+\d+\s)|....ftyp(avi[fs]|hei[cmsx]|hev[cx]|mif1|msf1)",
    re.DOTALL,
)
_SIGNATURE_BYTES = 32
_METADATA_DIRECTORIES = ("__MACOSX", "@eaDir")
HIDDEN_REASON = "hidden"
_VIDEO_REASON = "of video, which `zsl predict --every 1` reads"
_MAX_NAMED_PATHS = 3


def is_hidden(name: str) -> bool:
    """Return whether `name` is a dotfile or an operating system's metadata directory."""
    return name.startswith(".") or name in _METADATA_DIRECTORIES


def is_video_file(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` has the suffix of a clip."""
    return os.path.splitext(path)[1].lower() in VIDEO_SUFFIXES


def has_file_with_suffix(directory: str | os.PathLike[str], suffixes: Collection[str]) -> bool:
    """Return whether a file under `directory`, and not hidden, has one of `suffixes`."""
    visited = set()
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        suffixes_in_use = (os.path.splitext(name)[1] for name in names if not is_hidden(name))
        if any(suffix.lower() in suffixes for suffix in suffixes_in_use):
            return True
        is_new = (real_path := os.path.realpath(parent)) not in visited
        visited.add(real_path)
        subdirectories[:] = [name for name in subdirectories if is_new and not is_hidden(name)]
    return False


def find_skip_reason(path: Path) -> str | None:
    """Return why a file is not an image; None if it has an image's suffix or signature."""
    suffix = path.suffix.lower()
    if suffix in IMAGE_SUFFIXES:
        return None
    if suffix in _CAMERA_RAW_SUFFIXES:
        return "in a camera's raw format"
    try:
        if not path.is_file():  # opening a named pipe would block
            return "not a regular file"
        with path.open("rb") as file:
            is_image = _IMAGE_SIGNATURE_PATTERN.match(file.read(_SIGNATURE_BYTES))
    except OSError as error:
        return f"unreadable ({error.strerror})"
    if is_image:
        return None
    return _VIDEO_REASON if suffix in VIDEO_SUFFIXES else "not in a supported image format"


def list_entries(directory: Path) -> list[Path]:
    """Return the sorted entries of `directory`, or raise InputError if it is unreadable."""
    try:
        return [directory / name for name in sorted(os.listdir(directory))]
    except OSError as error:
        raise InputError(f"{directory}: {error.strerror}.") from error


class SkippedPaths:
    """Counts by reason the entries that are skipped under `root`, for one summary."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._counts: Counter[str] = Counter()
        self._examples: defaultdict[str, list[str]] = defaultdict(list)
        self._excluded_paths: set[Path] = set()

    def exclude(self, path: Path) -> None:
        """Never count `path`, which is read as something other than an image."""
        self._excluded_paths.add(path)

    def add(self, path: Path, reason: str) -> None:
        """Count `path`, which is under `root`."""
        if path in self._excluded_paths:
            return
        self._counts[reason] += 1
        if self._counts[reason] <= _MAX_NAMED_PATHS:
            self._examples[reason].append(str(path.relative_to(self._root)))

    def log_summary(self) -> None:
        """Log the counts and the first paths. Hidden entries alone are not a warning."""
        if not self._counts:
            return
        total_count = self._counts.total()
        details = (
            f"{count:,} {reason}: {format_names(self._examples[reason])}"
            + (", ..." if count > _MAX_NAMED_PATHS else "")
            for reason, count in self._counts.items()
        )
        log.log(
            logging.INFO if set(self._counts) == {HIDDEN_REASON} else logging.WARNING,
            "%s: skipped %s (%s).",
            self._root,
            "1 file or directory" if total_count == 1 else f"{total_count:,} files or directories",
            "; ".join(details),
        )


class _DirectoryWalker:
    """Visits each directory under `root` once, by its real name in preference to a link."""

    def __init__(self, root: Path, skipped: SkippedPaths, include_videos: bool) -> None:
        self._real_root = root.resolve()
        self._accepted_reasons = (None, _VIDEO_REASON) if include_videos else (None,)
        self._skipped = skipped
        self._visited = {self._real_root, *self._real_root.parents}

    def _register_directory(self, directory: Path) -> bool:
        """Mark `directory` as visited, and return whether it is to be read by this name."""
        target = directory.resolve()
        has_real_name = (
            directory.is_symlink()
            and target.is_relative_to(self._real_root)
            and not any(map(is_hidden, target.relative_to(self._real_root).parts))
        )
        if has_real_name or target in self._visited:
            self._skipped.add(directory, "linked to a directory that is already listed")
            return False
        self._visited.add(target)
        return True

    def list_images(self, entries: list[Path]) -> Iterator[Path]:
        """Yield the images among and under the `entries` of one directory."""
        directories = {path for path in entries if os.path.isdir(path)}
        # Registered before descending, so that a deeper link cannot take a directory's place.
        new_directories = {
            path
            for path in sorted(directories)
            if not is_hidden(path.name) and self._register_directory(path)
        }
        for path in entries:
            if is_hidden(path.name):
                self._skipped.add(path, HIDDEN_REASON)
            elif path in new_directories:
                yield from self._list_directory(path)
            elif path in directories:
                continue
            elif (reason := find_skip_reason(path)) in self._accepted_reasons:
                yield path
            else:
                self._skipped.add(path, str(reason))

    def _list_directory(self, directory: Path) -> Iterator[Path]:
        try:
            names = sorted(os.listdir(directory))
        except OSError as error:
            self._skipped.add(directory, f"unreadable ({error.strerror})")
        else:
            yield from self.list_images([directory / name for name in names])


def list_images(
    directory: Path, skipped: SkippedPaths | None = None, *, include_videos: bool = False
) -> Iterator[Path]:
    """Recursively yield the image files in `directory`, sorted by name.

    Other entries are added to `skipped`. If it is None, their summary is logged at the end.
    """
    summary = skipped or SkippedPaths(directory)
    yield from _DirectoryWalker(directory, summary, include_videos).list_images(
        list_entries(directory)
    )
    if skipped is None:
        summary.log_summary()
