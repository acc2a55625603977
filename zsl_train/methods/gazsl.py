"""A generator of features from noisy text, trained as a WGAN-GP with a visual pivot.

Zhu et al. 2018, A Generative Adversarial Approach for Zero-Shot Learning from Noisy Texts. The
noise that `entry` uses is a stored table, so a class always gets the same rows.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, leaky_relu, normalize, one_hot, relu

from zsl_train.core.linalg import sample_fixed_noise
from zsl_train.core.networks import Network, NetworkMethod, apply_with_float32_bias, create_linear
from zsl_train.core.trainer import Learner, TrainerConfig, run_training, step_optimizers
from zsl_train.data.statistics import FitData
from zsl_train.methods import base
from zsl_train.methods.base import Count, NonNegative, Positive

_NEIGHBOR_COUNT = 20
_MASKED_SIMILARITY = -2  # below every cosine
_ADAM_BETAS = (0.5, 0.9)
_GRADIENT_PENALTY_WEIGHT = 10
_GROUP_SPARSITY_WEIGHT = 1e-4
_SQRT_EPSILON = 1e-12  # keeps the gradient of a norm finite at zero


class Config(TrainerConfig, frozen=True, kw_only=True):
    """The settings of `gazsl`.

    Attributes:
        rule: "pivot" scores the mean of a class's generated features; "knn" lets them vote.
        hidden: The hidden dimension of the generator and the critic.
        suppress_noise: Whether TF-IDF descriptions pass a linear layer that can zero words.
        reduced: The output dimension of that layer.
        noise: The dimension of the generator's noise.
        critic_steps: The number of critic updates for each generator update.
        pivot: The weight of the visual pivot loss.
        decay: The weight of the L2 penalty on the generator's weights.
        generated: The number of generated features for each class.
    """

    PAPER: ClassVar[dict[str, Any]] = {
        "steps": 3000,
        "batch": 1000,
        "rate": 1e-4,
        "validate_every": 40,
        "patience": 75,
        "hidden": 4096,
        "reduced": 1000,
        "noise": 100,
        "decay": 1e-3,
        "pivot": 1.0,
    }
    steps: Count = 1500
    batch: Count = 256
    rate: Positive = 5e-4
    rule: Literal["pivot", "knn"] = "pivot"
    hidden: Count = 1024
    suppress_noise: bool = True
    reduced: Count = 512
    noise: Count = 32
    critic_steps: Count = 5
    pivot: NonNegative = 5.0
    decay: NonNegative = 1e-4
    generated: Count = 60


class Generator(Network):
    """G(a, z). Its first layer is split by input, as the description's part is one per class."""

    STORED_KEYS: ClassVar[Mapping[str, str]] = {
        "suppression_layer": "reduce",
        "description_layer": "describe",
        "noise_layer": "perturb",
        "output_layer": "output",
    }
    suppression_layer: nn.Linear | None
    description_layer: nn.Linear
    noise_layer: nn.Linear
    output_layer: nn.Linear

    def project_descriptions(self, descriptions: Tensor) -> Tensor:
        """Return the descriptions' part of the first layer, (classes, hidden)."""
        if self.suppression_layer is not None:
            descriptions = self.suppression_layer(descriptions)
        return self.description_layer(descriptions)

    def forward(self, conditions: Tensor, noise: Tensor) -> Tensor:
        """Return features in (-1, 1), given `conditions` from `project_descriptions`."""
        hidden = leaky_relu(conditions + self.noise_layer(noise), negative_slope=0.01)
        return torch.tanh(apply_with_float32_bias(self.output_layer, hidden))


class Critic(Network):
    """The critic. Its two heads are one layer: output 0 is d(x), and the rest are class logits."""

    hidden_layer: nn.Linear
    output_layer: nn.Linear

    def forward(self, features: Tensor) -> Tensor:
        """Return both heads' outputs, (samples, 1 + classes)."""
        return self.output_layer(relu(self.hidden_layer(features)))


def compute_gradient_penalty(hidden_weight: Tensor, head_weight: Tensor, active: Tensor) -> Tensor:
    """Return the WGAN-GP penalty of d(x) = w · relu(W x + b).

    The gradient of d is (active ⊙ w) W, so no second backward pass is needed.

    Args:
        hidden_weight: W, (hidden, features).
        head_weight: w, (hidden,).
        active: 1 where a hidden unit is positive and otherwise 0, (samples, hidden).
    """
    gradient = active @ (hidden_weight * head_weight[:, None])
    norms = (gradient.float().square().sum(1) + _SQRT_EPSILON).sqrt()
    return _GRADIENT_PENALTY_WEIGHT * (norms - 1).square().mean()


def compute_pivot_loss(generated: Tensor, labels: Tensor, class_means: Tensor) -> Tensor:
    """Return the mean distance between generated and real class means; 0 for an absent class."""
    membership = one_hot(labels, len(class_means)).T.float()
    counts = membership.sum(1, keepdim=True)
    differences = membership @ generated.float() / counts.clamp(min=1) - class_means
    distances = (differences.square().sum(1) + _SQRT_EPSILON).sqrt()
    return (distances * (counts[:, 0] > 0)).mean()


class Gazsl(NetworkMethod):
    """Compares a sample with the features that are generated from each class's description."""

    config_type = Config
    iterative = True
    NETWORK_TYPES: ClassVar[Mapping[str, type[Network]]] = {"generator": Generator}
    STORED_KEYS: ClassVar[Mapping[str, str]] = {
        **NetworkMethod.STORED_KEYS,
        "midrange": "middle",
        "noise_table": "table",
    }
    config: Config
    generator: Generator
    midrange: Tensor
    half_range: Tensor
    noise_table: Tensor

    @classmethod
    def fit(cls, data: FitData, config: Config) -> "Gazsl":
        """Train the generator against the critic."""
        return run_training(GazslLearner, data, config)

    def embed(self, features: Tensor) -> Tensor:
        """Scale features to the generator's output range, then to unit length."""
        return normalize((features - self.midrange) / self.half_range)

    def entry(self, descriptions: Tensor) -> Tensor:
        """Return each class's generated features for "knn", or else their mean, as unit rows."""
        conditions = self.generator.project_descriptions(self.scaled(descriptions))
        rows = self.generator(conditions[:, None], self.noise_table)
        return normalize(rows if self.config.rule == "knn" else rows.mean(1, keepdim=True), dim=2)

    def score(
        self, embeddings: Tensor, bank: Tensor, class_indices: Tensor, seen: Tensor
    ) -> Tensor:
        """Return cosine similarities or, for "knn", scores that rank classes by their votes."""
        similarity = embeddings @ bank.T
        if self.config.rule == "pivot":
            return similarity
        seen_scores = self._score_by_votes(similarity, class_indices, seen)
        unseen_scores = self._score_by_votes(similarity, class_indices, ~seen)
        return torch.where(seen, seen_scores, unseen_scores)

    def _score_by_votes(self, similarity: Tensor, class_indices: Tensor, mask: Tensor) -> Tensor:
        """Run a vote among the rows in `mask`. Their winner gets their best similarity.

        γ can therefore compare the seen winner with the unseen one.
        """
        neighbor_count = min(_NEIGHBOR_COUNT, self.config.generated)
        neighbors = similarity.where(mask, _MASKED_SIMILARITY).topk(neighbor_count)
        votes = torch.zeros_like(similarity).scatter_add(
            1, class_indices[neighbors.indices], torch.ones_like(neighbors.values)
        )
        # The similarity counts for less than one vote, so it only breaks ties.
        support = (votes[:, class_indices] + similarity / 4) / (5 * _NEIGHBOR_COUNT)
        max_support = support.where(mask, _MASKED_SIMILARITY).amax(1, keepdim=True)
        return support - max_support + neighbors.values[:, :1]


class GazslLearner(Learner[Gazsl, Config]):
    """Trains the generator and the critic on features that are scaled to [-1, 1]."""

    def __init__(self, data: FitData, config: Config) -> None:
        super().__init__(data, config)
        minimum, maximum = data.features.aminmax(dim=0)
        self.midrange = (maximum + minimum) / 2
        self.half_range = ((maximum - minimum) / 2).clamp(min=1e-6)
        self.features = (data.features - self.midrange) / self.half_range
        self.class_means = ((data.means - self.midrange) / self.half_range).float()
        self.descriptions = base.scaled(data, config).float()
        class_count, description_dim = self.descriptions.shape
        feature_dim = self.features.shape[1]

        has_tfidf = any(source.kind == "tfidf" for source in data.dataset.sources)
        suppress = config.suppress_noise and has_tfidf
        condition_dim = config.reduced if suppress else description_dim
        self.generator = Generator(
            suppression_layer=create_linear(description_dim, config.reduced) if suppress else None,
            description_layer=create_linear(condition_dim, config.hidden),
            noise_layer=create_linear(config.noise, config.hidden, bias=False),
            output_layer=create_linear(config.hidden, feature_dim),
        ).to(data.device)
        self.critic = Critic(
            hidden_layer=create_linear(feature_dim, config.hidden),
            output_layer=create_linear(config.hidden, 1 + class_count),
        ).to(data.device)
        self.generator_optimizer = self.add_optimizer(
            self.generator.parameters(), config.rate, betas=_ADAM_BETAS
        )
        self.critic_optimizer = self.add_optimizer(
            self.critic.parameters(), config.rate, betas=_ADAM_BETAS
        )

    def _generate_features(self, conditions: Tensor, labels: Tensor) -> Tensor:
        noise = torch.randn(len(labels), self.config.noise, device=labels.device)
        return self.generator(conditions.index_select(0, labels), noise)

    def compute_critic_loss(
        self, real: Tensor, fake: Tensor, labels: Tensor, real_fractions: Tensor
    ) -> Tensor:
        """Return the Wasserstein loss, the gradient penalty and both classification losses, summed.

        The penalty applies at `fake.lerp(real, real_fractions)`.
        """
        critic = self.critic
        preactivations = critic.hidden_layer(torch.cat([real, fake]))
        real_outputs, fake_outputs = critic.output_layer(relu(preactivations)).float().chunk(2)
        # The hidden layer is linear, so interpolating its outputs equals interpolating its inputs.
        real_hidden, fake_hidden = preactivations.detach().chunk(2)
        active = fake_hidden.lerp(real_hidden, real_fractions.to(preactivations.dtype)).gt_(0)
        penalty = compute_gradient_penalty(
            critic.hidden_layer.weight, critic.output_layer.weight[0], active
        )
        real_class_loss = cross_entropy(real_outputs[:, 1:], labels)
        fake_class_loss = cross_entropy(fake_outputs[:, 1:], labels)
        wasserstein_loss = fake_outputs[:, 0].mean() - real_outputs[:, 0].mean()
        return wasserstein_loss + penalty + (real_class_loss + fake_class_loss)

    def compute_generator_loss(self, fake: Tensor, labels: Tensor) -> Tensor:
        """Return the adversarial, classification and pivot losses and the penalties, summed."""
        config = self.config
        generator = self.generator
        outputs = self.critic(fake).float()
        loss = cross_entropy(outputs[:, 1:], labels) / 2 - outputs[:, 0].mean()
        loss = loss + config.pivot * compute_pivot_loss(fake, labels, self.class_means)
        layers = (generator.description_layer, generator.noise_layer, generator.output_layer)
        loss = loss + config.decay * sum(layer.weight.square().sum() for layer in layers)
        if generator.suppression_layer is not None:
            # A group lasso with one group for each word, which zeroes whole words.
            squared_norms = generator.suppression_layer.weight.square().sum(0)
            loss = loss + config.decay * squared_norms.sum()
            loss = loss + _GROUP_SPARSITY_WEIGHT * (squared_norms + _SQRT_EPSILON).sqrt().sum()
        return loss

    def train_critic(self, conditions: Tensor) -> Tensor:
        """Update the critic once, given every class's `project_descriptions`. Return its loss."""
        indices = self.sample_batch_indices()
        labels = self.data.labels[indices]
        real_fractions = torch.rand(len(indices), 1, device=indices.device)
        with self.autocast():
            with torch.no_grad():
                fake = self._generate_features(conditions, labels)
            real = self.features[indices].to(fake.dtype)
            loss = self.compute_critic_loss(real, fake, labels, real_fractions)
        return step_optimizers(loss, self.critic_optimizer)

    def train_step(self) -> Tensor:
        """Update the critic `critic_steps` times and the generator once. Return the total loss."""
        with self.autocast():
            conditions = self.generator.project_descriptions(self.descriptions)
        critic_loss = sum(self.train_critic(conditions) for _ in range(self.config.critic_steps))
        labels = self.data.labels[self.sample_batch_indices()]
        with self.autocast():
            loss = self.compute_generator_loss(self._generate_features(conditions, labels), labels)
        return step_optimizers(loss, self.generator_optimizer) + critic_loss

    def create_method(self, config: Config) -> Gazsl:
        """Return the generator with a fixed noise table. Prediction does not need the critic."""
        noise_shape = (config.generated, config.noise)
        return Gazsl.of(
            self.data,
            config,
            midrange=self.midrange,
            half_range=self.half_range,
            noise_table=sample_fixed_noise(noise_shape, self.data.seed, self.features),
            **self.generator.state_dict(prefix="generator."),
        )
