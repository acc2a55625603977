"""Features and text embeddings that share a space, as a vision-language model's do."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import torch
from torch.nn.functional import normalize

from zsl_runtime.bundle.manifest import DescriptionSource, TextEncoderSpec
from zsl_runtime.decision import DecisionRule
from zsl_runtime.metrics import Margins
from zsl_runtime.readers.datasets import Samples
from zsl_train.core.scoring import compute_class_scores
from zsl_train.data.dataset import TrainingDataset
from zsl_train.encoders.image import EncoderSpec
from zsl_train.encoders.vision_language import TextTower

DIM = 32


@dataclass
class AlignedData:
    """A training dataset, and test samples of all its classes."""

    dataset: TrainingDataset
    test_features: torch.Tensor
    test_labels: np.ndarray

    def shuffle_texts(self):
        """Return the same data with texts that mean nothing."""
        generator = torch.Generator().manual_seed(5)
        texts = normalize(torch.randn(self.dataset.descriptions.shape, generator=generator))
        return replace(self, dataset=replace(self.dataset, descriptions=texts))

    def compute_prompt_scores(self):
        dataset = self.dataset
        return dataset.prompt_alignment.compute_logits(self.test_features, dataset.descriptions)

    def compute_scores(self, run):
        embeddings, signals = run.head.embed(self.test_features)
        bank_inputs = map(torch.from_numpy, run.build_bank().graph_inputs.values())
        return compute_class_scores(run.head.method, embeddings, *bank_inputs), signals.numpy()

    def measure_prompts(self):
        scores = self.compute_prompt_scores().numpy()
        margins = Margins.from_scores(scores, self.test_labels, self.dataset.seen)
        return margins.compute_accuracies(0)

    def measure_run(self, run):
        bank = run.build_bank()
        rule = DecisionRule.create(run.manifest.calibration, bank.seen, bank.score_bias, "gzsl")
        stacked = rule.stack_candidates(*self.compute_scores(run))[:, np.argsort(rule.candidates)]
        return Margins.from_scores(stacked, self.test_labels, bank.seen).compute_accuracies(0)


def create_aligned_data(seen=26, unseen=10, count=12, text_noise=1.2, noise=1.0, seed=0):
    """Return classes whose text is their mean feature plus `text_noise`."""
    generator = torch.Generator().manual_seed(seed)
    class_count = seen + unseen
    means = torch.randn(class_count, DIM, generator=generator)
    texts = normalize(means + text_noise * torch.randn(means.shape, generator=generator))

    def draw_features(labels):
        return 2 + means[labels] + noise * torch.randn(len(labels), DIM, generator=generator)

    labels = np.repeat(np.arange(seen), count)
    test_labels = np.repeat(np.arange(class_count), 30)
    names = [f"class {index:02}" for index in range(class_count)]
    spec = TextEncoderSpec(name="towers", window=8, pad_id=0, name_prompt="{}", lowercase=True)
    encoder = SimpleNamespace(
        spec=EncoderSpec(name="towers", image_size=32),
        text_tower=TextTower("towers", 0, DIM, 30.0),
        intensity_range=None,
        license=None,
        compute_key=lambda: "key",
    )
    dataset = TrainingDataset(
        samples=Samples("image", [names[label] for label in labels]),
        fingerprints=np.arange(len(labels), dtype=np.uint64),
        labels=labels,
        features=draw_features(labels),
        names=names,
        sources=[DescriptionSource(kind="names", dim=DIM, text_encoder=spec)],
        descriptions=normalize(texts - texts.mean(1, keepdim=True)),
        encoder=encoder,
    )
    return AlignedData(dataset, draw_features(test_labels), test_labels)
