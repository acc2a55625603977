"""Checkpoints in the cache directory, from which interrupted training resumes."""

import io
import math
import pickle
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from zsl_runtime.errors import InputError
from zsl_runtime.utils.files import (
    OutputLockedError,
    get_cache_path,
    warn_about_cache,
    write_atomically,
)
from zsl_train.core.config import Config
from zsl_train.data.dataset import TrainingDataset
from zsl_train.data.statistics import FitData
from zsl_train.devices import get_rank_and_world_size
from zsl_train.encoders.image import hash_tensors

# Part of each file's name. Increment it when the content or a learner's `state_dict` changes.
_CHECKPOINT_VERSION = 2


class TrainingState(msgspec.Struct):
    """The progress of the training loop. The `best_` fields are set only by validation."""

    step: int = 0
    best_step: int = 0
    best_metric: float = -math.inf
    best_weights: dict[str, Tensor] = {}
    finished: bool = False


@dataclass(frozen=True)
class Checkpoint:
    """A file with the state of a model, its optimisers and its device's random generator."""

    path: Path
    model: nn.Module
    optimizers: Sequence[Optimizer]
    device: torch.device

    def save(self, state: TrainingState) -> None:
        """Replace the file atomically, or log a warning if the cache is not writable."""
        content = {
            "state": msgspec.structs.asdict(state),
            "model": self.model.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "rng": self._get_rng().get_state(),
        }
        buffer = io.BytesIO()
        torch.save(content, buffer)
        try:
            write_atomically(self.path, buffer.getvalue())
        except OutputLockedError:
            pass  # another job is saving the same fit
        except (OSError, InputError):
            warn_about_cache(self.path.parent, "a checkpoint cannot be written")

    def restore(self) -> TrainingState:
        """Load the file in place and return its state, or the initial state if that fails."""
        try:
            content = torch.load(self.path, weights_only=True)
        except (FileNotFoundError, NotADirectoryError):
            return TrainingState()
        except (OSError, EOFError, RuntimeError, pickle.UnpicklingError):
            warn_about_cache(self.path, "the checkpoint cannot be read")
            return TrainingState()
        self.model.load_state_dict(content["model"])
        for optimizer, optimizer_state in zip(self.optimizers, content["optimizers"], strict=True):
            optimizer.load_state_dict(optimizer_state)
        self._get_rng().set_state(content["rng"])
        return TrainingState(**content["state"])

    def _get_rng(self) -> torch.Generator:
        if self.device.type == "cuda":
            return torch.cuda.default_generators[self.device.index]
        return torch.default_generator


def register_checkpoint_path(data: FitData, config: Config) -> Path:
    """Return the path that identifies this fit, and record it for `discard_checkpoints`."""
    dataset = data.dataset
    dataset_hash = dataset.get_or_compute(
        "hash",
        lambda: hash_tensors(
            [dataset.features, dataset.descriptions, torch.tensor(dataset.labels)]
        ),
    )
    _, world_size = get_rank_and_world_size()
    fit_hash = hash_tensors(
        [torch.tensor(indices) for indices in vars(data.fold).values()],
        _CHECKPOINT_VERSION,
        type(config).__module__,
        config,
        data.seed,
        data.device.type,
        world_size,
    )
    path = get_cache_path(f"checkpoints/{dataset_hash}/{fit_hash}.pt")
    _get_registered_paths(dataset).add(path)
    return path


def discard_checkpoints(dataset: TrainingDataset) -> None:
    """Delete the checkpoints of every fit that this process ran on `dataset`."""
    for path in _get_registered_paths(dataset):
        with suppress(OSError):
            path.unlink()


def _get_registered_paths(dataset: TrainingDataset) -> set[Path]:
    return dataset.get_or_compute("checkpoints", set[Path])
