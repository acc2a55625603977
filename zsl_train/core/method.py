"""The abstract base class of all methods, and the scaling of class descriptions."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.nn.functional import normalize
from typing_extensions import Self

from zsl_runtime.bundle.manifest import DescriptionSource
from zsl_train.core.config import Config
from zsl_train.core.linalg import compute_squared_distances
from zsl_train.core.tensor_module import TensorModule
from zsl_train.data.dataset import Memoized
from zsl_train.data.statistics import FitData


def scale_descriptions(
    descriptions: Tensor, center: Tensor, sources: Sequence[DescriptionSource], config: Config
) -> Tensor:
    """Bring each source's columns to a common scale, then apply `config.source_weights`.

    `config.scaling` "unit" gives rows of length 1, and "range" values of about 0 to 1. "sphere"
    gives centred rows of equal length, so that none is a hub. "raw" changes nothing.

    Args:
        descriptions: Raw descriptions, (classes, description_dim).
        center: The seen classes' mean description, (description_dim,).
        sources: The sources of the columns, in order.
        config: The method's settings.
    """
    dims = [source.dim for source in sources]
    weights = config.source_weights or (1.0,) * len(sources)
    weight_norm = sum(weight * weight for weight in weights) ** 0.5
    blocks = []
    for source, block, block_center, weight in zip(
        sources, descriptions.split(dims, dim=1), center.split(dims), weights, strict=True
    ):
        if config.scaling != "raw":
            block = _scale_source(block, block_center, source, config)
        blocks.append(block * (weight / weight_norm))
    return torch.cat(blocks, dim=1)


def _scale_source(
    block: Tensor, center: Tensor, source: DescriptionSource, config: Config
) -> Tensor:
    if source.kind == "attributes":
        low = block.new_tensor(source.low)
        high = block.new_tensor(source.high)
        if min(source.low) >= 0 and config.scaling != "sphere":
            block = (block / high) ** config.power
            return block if config.scaling == "range" else normalize(block)
        if config.scaling == "range":
            return (block - low) / (high - low)
        block = (block - center) / (high - low)
    elif source.kind != "tfidf" or config.scaling == "sphere":
        block = block - center
    return normalize(block) * (1 if config.scaling == "unit" else source.dim**0.5 / 4)


def scaled(data: FitData, config: Config, descriptions: Tensor | None = None) -> Tensor:
    """Return `descriptions`, by default the seen classes', as `Method.scaled` will, in float64."""
    if descriptions is None:
        descriptions = data.descriptions
    center = data.descriptions.mean(0)
    return scale_descriptions(descriptions, center, data.dataset.sources, config).double()


def get_scaling_key(config: Config) -> Hashable:
    """Return a cache key that is equal for configs that scale descriptions identically."""
    return config.scaling, config.power, config.source_weights


class Method(TensorModule, Memoized, ABC):
    """A fitted method: `embed`, `entry` and `score`, over the tensors that `fit` names.

    Attributes:
        config_type: The class of the method's settings.
        similarity: The default `score`. For "cosine", `embed` and `entry` must return unit rows.
        rows_are_embeddings: Whether a mean embedding can serve as a bank row.
        iterative: Whether the method is too slow to fit again for each optimised encoder.
        has_absolute_scores: Whether a low best score alone shows that no class fits a sample.
        config: An instance of `config_type`. A subclass narrows its type.
        encoder_weights: Set by a `fit` that tunes the encoder. The run stores them separately.
        description_center: The seen classes' mean raw description.
        seen_rows: The seen classes' bank rows, if the method derives them from samples. Otherwise
            seen classes get `entry` of their descriptions, as unseen ones do.
        seen_class_indices: The class of each of `seen_rows`, if a class has several.
        gate_centers: The seen classes' centres for the Gaussian gate; by default their means.
    """

    config_type: ClassVar[type[Config]] = Config
    similarity: ClassVar[Literal["cosine", "dot", "euclidean"]] = "cosine"
    rows_are_embeddings: bool = True
    iterative: bool = False
    has_absolute_scores: ClassVar[bool] = False
    STORED_KEYS: ClassVar[Mapping[str, str]] = {
        "description_center": "description_centre",
        "seen_class_indices": "seen_owners",
        "gate_centers": "gate_centres",
    }
    OPTIONAL_TENSORS: ClassVar[tuple[str, ...]] = (
        "seen_rows",
        "seen_class_indices",
        "gate_centers",
    )
    config: Any
    description_center: Tensor
    seen_rows: Tensor | None
    seen_class_indices: Tensor | None
    gate_centers: Tensor | None

    def __init__(
        self, config: Config, sources: Sequence[DescriptionSource], tensors: Mapping[str, Tensor]
    ) -> None:
        super().__init__(tensors)
        self.config = config
        self.sources = sources
        self.encoder_weights: Mapping[str, Tensor] = {}

    @classmethod
    @abstractmethod
    def fit(cls, data: FitData, config: Any) -> Self:
        """Fit the method to the seen classes of `data`. `config` is a `config_type`."""

    @classmethod
    def of(cls, data: FitData, config: Config, **tensors: Tensor) -> Self:
        """Create the method that `fit` returns. Each of `tensors` becomes an attribute."""
        tensors["description_center"] = data.descriptions.mean(0)
        return cls(config, data.dataset.sources, tensors)

    @classmethod
    def get_default_fold_count(cls, config: Any) -> int:
        """Return the number of validation folds to use if `config.folds` is None."""
        return 1 if cls.iterative else 5

    def refit(self, data: FitData) -> "Method":
        """Return this method, fitted on `data` with the same settings."""
        return type(self).fit(data, self.config)

    def scaled(self, descriptions: Tensor) -> Tensor:
        """Return raw `descriptions` scaled as the settings specify: see `scale_descriptions`."""
        return scale_descriptions(descriptions, self.description_center, self.sources, self.config)

    @abstractmethod
    def embed(self, features: Tensor) -> Tensor:
        """Map (samples, feature_dim) to (samples, embedding_dim)."""

    @abstractmethod
    def entry(self, descriptions: Tensor) -> Tensor:
        """Map raw descriptions to bank rows: (classes, row_dim), or (classes, rows, row_dim)."""

    def score(
        self, embeddings: Tensor, bank: Tensor, class_indices: Tensor, seen: Tensor
    ) -> Tensor:
        """Score each sample against each bank row. Higher is better.

        Args:
            embeddings: The result of `embed`, (samples, embedding_dim).
            bank: The rows of all classes, (rows, row_dim).
            class_indices: The class of each row.
            seen: Whether each row's class is seen.

        Returns:
            The scores, (samples, rows).
        """
        if self.similarity == "euclidean":
            return -compute_squared_distances(embeddings, bank)
        return embeddings @ bank.T

    @property
    def pair_dim(self) -> int:
        """The number of floats that `score` holds for each sample and row. It bounds batches."""
        return 1

    def blend(self, rows: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """Move each class's rows towards a target that was computed from its examples.

        Args:
            rows: (classes, rows, row_dim).
            targets: (classes, 1, row_dim).
            weights: (classes, 1, 1). At 0 the rows stay, and at 1 their mean moves to the target.
        """
        is_cosine = self.similarity == "cosine"
        if is_cosine:
            targets = normalize(targets, dim=2)
        blended = rows + weights * (targets - rows.mean(dim=1, keepdim=True))
        return normalize(blended, dim=2) if is_cosine else blended

    def to_gate_space(self, embeddings: Tensor) -> Tensor:
        """Return the points in which the Gaussian and LoOP gates detect novelty."""
        return embeddings

    def update_unseen_classes(self, unseen_descriptions: Tensor) -> Self:
        """Return this method for another list of unseen classes. Most do not depend on the list."""
        return self
