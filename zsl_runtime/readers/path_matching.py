"""Matching of local files to the paths that another program wrote, perhaps on another machine."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from zsl_runtime.errors import InputError
from zsl_runtime.utils.names import format_names

PathKey = tuple[str, ...]


def split_path(path: str) -> PathKey:
    """Return the components of a POSIX or Windows path."""
    parts = unicodedata.normalize("NFC", path).replace("\\", "/").split("/")
    return tuple(part for part in parts if part not in ("", ".", ".."))


def match_paths(
    files: Mapping[Path, Path],
    keys: Iterable[PathKey],
    create_key: Callable[[str], PathKey] = split_path,
) -> dict[Path, PathKey | InputError]:
    """Match each file to the key that has the longest ending in common with its absolute path.

    Cameras reuse file names, so a key belongs to at most one file, and a tie is an error.

    Args:
        files: Each file, and its path relative to the input directory.
        keys: The other program's paths, as `create_key` gives them.
        create_key: Splits a path.

    Returns:
        The key or the error of each file that matches one.
    """
    keys_by_ending = defaultdict(list)
    for key in keys:
        for start in range(len(key)):
            keys_by_ending[key[start:]].append(key)
    matches: dict[Path, PathKey | InputError] = {}
    claims = defaultdict(list)
    for path, relative_path in files.items():
        parts = create_key(os.path.abspath(path))
        depth = len(create_key(str(relative_path)))
        candidates, length = _find_candidates(path, parts, depth, keys_by_ending)
        if len(candidates) > 1:
            matches[path] = _create_tie_error(path, map("/".join, candidates))
        elif candidates:
            claims[candidates[0]].append(((length, length == depth), path))
    for key, key_claims in claims.items():
        best_rank = max(rank for rank, _ in key_claims)
        paths = [path for rank, path in key_claims if rank == best_rank]
        is_unique = len(set(map(os.path.realpath, paths))) == 1
        matches |= dict.fromkeys(
            paths, key if is_unique else _create_tie_error("/".join(key), paths)
        )
    return matches


def _find_candidates(
    path: Path, parts: PathKey, depth: int, keys_by_ending: Mapping[PathKey, Sequence[PathKey]]
) -> tuple[Sequence[PathKey], int]:
    """Return the keys that may name `path`, and the number of components that they share."""
    for start in range(len(parts)):
        ending = parts[start:]
        keys = keys_by_ending.get(ending, ())
        if ending in keys:
            return [ending], len(ending)
        # A key with another directory must match all of the path below the input directory.
        if keys and len(ending) >= depth:
            parents = Path(os.path.abspath(path)).parents[len(ending) - 1 :]
            name = parts[start - 1 : start]
            directory = next((item for item in parents if split_path(item.name) == name), path)
            # If the key's directory exists beside this one, it is not this one's earlier name.
            return [
                key for key in keys if not os.path.isdir(directory.parent / key[-len(ending) - 1])
            ], len(ending)
    return [], 0


def _create_tie_error(name: object, candidates: Iterable[object]) -> InputError:
    return InputError(
        f"{name} is ambiguous in the detections: it matches {format_names(candidates, 3)}. Give "
        "the directory that the detector was given."
    )
