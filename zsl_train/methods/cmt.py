"""Cross-modal transfer: map samples to word vectors; a novelty gate chooses seen or unseen.

Socher et al. 2013, Zero-Shot Learning Through Cross-Modal Transfer. The gates themselves are in
`zsl_train.core.detectors`, as any method may use them.
"""

from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad
from typing_extensions import Self

from zsl_runtime.bundle.manifest import Gate
from zsl_train.core.linalg import compute_squared_distances, minimize_lbfgs
from zsl_train.data.statistics import FitData
from zsl_train.devices import fork_seeded_rng
from zsl_train.methods import base
from zsl_train.methods.base import Count, Grid, Method, NonNegative

_TARGET_ACTIVATION = 0.035  # of each hidden unit, in the sparsity penalty
_MAP_WEIGHT_DECAY = 1e-4
_CLASSIFIER_WEIGHT_DECAY = 1e-3
_MAX_CLASSIFIER_ITERATIONS = 100


class Config(base.Config, frozen=True, kw_only=True):
    """The settings of `Cmt`."""

    SEARCH: ClassVar[list[Grid]] = [{"iterations": (60, 200)}]
    PAPER: ClassVar[dict[str, Any]] = {"iterations": 500, "scaling": "raw"}
    gate: Gate = "gaussian"
    scaling: base.Scaling = "sphere"
    layers: Literal[1, 2] = 2
    hidden: Count = 200
    sparsity: NonNegative = 5.0
    iterations: Count = 60


def _initialize_map(feature_dim: int, word_vectors: Tensor, config: Config) -> dict[str, Tensor]:
    """Return the map's initial parameters. Their order is that of L-BFGS's parameter vector."""
    hidden_dim = config.hidden if config.layers == 2 else feature_dim
    output_layer = {
        "output_weight": torch.randn(hidden_dim, word_vectors.shape[1]) * 0.1 / hidden_dim**0.5,
        "output_bias": word_vectors.mean(0),
    }
    if config.layers == 1:
        return output_layer
    hidden_layer = {
        "hidden_weight": torch.randn(feature_dim, hidden_dim) * 0.1 / feature_dim**0.5,
        "hidden_bias": torch.zeros(hidden_dim),
    }
    return hidden_layer | output_layer


def _compute_sparsity_penalty(hidden: Tensor) -> Tensor:
    """Return the Bernoulli KL divergence of the units' mean activations from the target, summed."""
    activation = ((1 + hidden.mean(0)) / 2).clamp(1e-6, 1 - 1e-6)
    target = _TARGET_ACTIVATION
    active_term = target * (target / activation).log()
    inactive_term = (1 - target) * ((1 - target) / (1 - activation)).log()
    return (active_term + inactive_term).sum()


def _fit_map(
    data: FitData, features: Tensor, word_vectors: Tensor, config: Config
) -> dict[str, Tensor]:
    """Return the parameters of the map from standardised `features` to `word_vectors`."""
    with fork_seeded_rng(data.seed, data.device):
        initial_parameters = _initialize_map(features.shape[1], word_vectors, config)
    parameters = {name: tensor.to(data.device) for name, tensor in initial_parameters.items()}
    targets = word_vectors[data.labels]

    def compute_loss() -> Tensor:
        hidden = features
        if config.layers == 2:
            hidden = torch.tanh(features @ parameters["hidden_weight"] + parameters["hidden_bias"])
        mapped = hidden @ parameters["output_weight"] + parameters["output_bias"]
        loss = (mapped - targets).square().sum() / (2 * len(features))
        squared_norm = sum(parameter.square().sum() for parameter in parameters.values())
        loss = loss + _MAP_WEIGHT_DECAY / 2 * squared_norm
        if config.layers == 1:
            return loss
        return loss + config.sparsity * _compute_sparsity_penalty(hidden)

    minimize_lbfgs(compute_loss, list(parameters.values()), config.iterations)
    return parameters


def _fit_softmax_classifier(
    features: Tensor, labels: Tensor, class_count: int, iterations: int
) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of L2-regularised softmax regression."""
    weight = features.new_zeros(features.shape[1], class_count)
    bias = features.new_zeros(class_count)

    def compute_loss() -> Tensor:
        loss = cross_entropy(features @ weight + bias, labels)
        return loss + _CLASSIFIER_WEIGHT_DECAY / 2 * weight.square().sum()

    minimize_lbfgs(compute_loss, [weight, bias], min(iterations, _MAX_CLASSIFIER_ITERATIONS))
    return weight, bias


class Cmt(Method):
    """A map to word vectors for the unseen classes, and a softmax classifier for the seen ones.

    An embedding is the mapped sample, then the seen classes' logits. A row is a word vector, then a
    one-hot code that selects a seen class's logit.
    """

    config_type = Config
    similarity = "euclidean"
    iterative = True
    STORED_KEYS = {
        **Method.STORED_KEYS,
        "hidden_weight": "first",
        "hidden_bias": "first_bias",
        "output_weight": "second",
        "output_bias": "second_bias",
        "classifier_weight": "softmax",
        "classifier_bias": "softmax_bias",
    }
    config: Config
    mean: Tensor
    deviation: Tensor
    hidden_weight: Tensor  # only with two layers
    hidden_bias: Tensor
    output_weight: Tensor
    output_bias: Tensor
    classifier_weight: Tensor
    classifier_bias: Tensor

    @classmethod
    def get_default_fold_count(cls, config: Config) -> int:
        """Return one more fold than other iterative methods get."""
        return 2

    @classmethod
    def fit(cls, data: FitData, config: Config) -> Self:
        """Fit the map and the classifier by L-BFGS, on standardised features."""
        word_vectors = base.scaled(data, config).float()
        class_count = len(word_vectors)
        features = ((data.features - data.mean) / data.deviation).float()
        map_parameters = _fit_map(data, features, word_vectors, config)
        weight, bias = _fit_softmax_classifier(
            features, data.labels, class_count, config.iterations
        )
        return cls.of(
            data,
            config,
            **map_parameters,
            mean=data.mean,
            deviation=data.deviation,
            classifier_weight=weight,
            classifier_bias=bias,
            seen_rows=torch.cat([word_vectors, torch.eye(class_count, device=data.device)], dim=1),
            gate_centers=word_vectors,
        )

    @property
    def _seen_count(self) -> int:
        return len(self.classifier_bias)

    def embed(self, features: Tensor) -> Tensor:
        """Return the mapped samples and the seen classes' logits, concatenated."""
        standardized = (features - self.mean) / self.deviation
        hidden = standardized
        if self.config.layers == 2:
            hidden = torch.tanh(standardized @ self.hidden_weight + self.hidden_bias)
        mapped = hidden @ self.output_weight + self.output_bias
        logits = standardized @ self.classifier_weight + self.classifier_bias
        return torch.cat([mapped, logits], dim=1)

    def entry(self, descriptions: Tensor) -> Tensor:
        """Return the word vectors, with zeros in place of the one-hot code."""
        return pad(self.scaled(descriptions), (0, self._seen_count))

    def to_gate_space(self, embeddings: Tensor) -> Tensor:
        """Return the word-vector columns of embeddings or rows."""
        return embeddings[:, : -self._seen_count]

    def score(
        self, embeddings: Tensor, bank: Tensor, class_indices: Tensor, seen: Tensor
    ) -> Tensor:
        """Return the logit for a seen class, and -distance² / 2 in word space for an unseen one."""
        distances = compute_squared_distances(
            self.to_gate_space(embeddings), self.to_gate_space(bank)
        )
        logits = embeddings[:, -self._seen_count :] @ bank[:, -self._seen_count :].T
        return torch.where(seen, logits, -distances / 2)
