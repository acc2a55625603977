"""Cross-modal transfer on CIFAR-10, with the paper's analyses."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.common import (
    ACCURACY_COLUMNS,
    CIFAR_DIRECTORY,
    CIFAR_WORD_VECTORS,
    compute_metrics,
    export_predictor,
    filter_by_class,
    get_accuracies,
    load_features,
    print_header,
    print_row,
)
from zsl_runtime import Predictor, evaluate
from zsl_runtime.decision import SEEN_SCORE_INDEX
from zsl_runtime.metrics import compute_roc_auc
from zsl_runtime.preprocessing.text import l2_normalize
from zsl_runtime.readers.datasets import Samples
from zsl_runtime.readers.word_vectors import read_vectors
from zsl_train import train
from zsl_train.core.detectors import GaussianGate

CASES: dict[str, tuple[str, dict[str, Any], Path]] = {
    "`cmt`, Gaussian gate": ("cmt", {}, CIFAR_WORD_VECTORS),
    "`cmt`, Gaussian gate, `unseen_share=0.2`": ("cmt", {"unseen_share": 0.2}, CIFAR_WORD_VECTORS),
    "`cmt`, LoOP gate": ("cmt", {"gate": "loop"}, CIFAR_WORD_VECTORS),
    "`cmt`, Bayesian pipeline": ("cmt", {"gate": "bayes"}, CIFAR_WORD_VECTORS),
    "`cmt`, Gaussian gate, one layer": ("cmt", {"layers": 1}, CIFAR_WORD_VECTORS),
    "`dap`, 25 attributes": ("dap", {}, CIFAR_DIRECTORY / "attributes.csv"),
    "`auto`": ("auto", {}, CIFAR_WORD_VECTORS),
}
DISTRACTOR_COUNTS = (0, 2, 4, 10, 20, 40)
UNSEEN_PAIRS = (("dog", "automobile"), ("deer", "ship"), ("dog", "horse"), ("airplane", "ship"))


def sweep_gamma(predictor: Predictor, test_samples: Samples) -> None:
    """Print accuracies at the γ that routes each percentage of samples to the unseen classes."""
    margins = evaluate(predictor, test_samples).margin
    print_header("% of samples passed as unseen", "U", "S", "Overall")
    for percentile in (0, 10, 20, 30, 50, 100):
        gamma = float(np.percentile(margins, percentile))
        metrics = compute_metrics(Predictor(predictor.bundle, gamma=gamma), test_samples)
        print_row(percentile, metrics["unseen"], metrics["seen"], metrics["accuracy"])


def measure_distractors(predictor: Predictor, unseen_samples: Samples) -> None:
    """Print each unseen class's ZSL accuracy as random or nearest words become classes."""
    words, word_vectors = read_vectors(CIFAR_DIRECTORY / "distractor_vectors.txt", None)
    class_names, class_vectors = read_vectors(CIFAR_WORD_VECTORS, None)
    candidates = [index for index, word in enumerate(words) if word not in class_names]
    print_header("Distractor words", *map(str, DISTRACTOR_COUNTS))
    for name in sorted(set(unseen_samples.labels)):
        features = filter_by_class(unseen_samples, [name]).features
        class_vector = class_vectors[class_names.index(name)]
        similarities = l2_normalize(word_vectors[candidates]) @ l2_normalize(class_vector)
        orders = {
            "random": np.random.default_rng(0).permutation(candidates),
            "nearest": np.take(candidates, np.argsort(-similarities)),
        }
        for order_name, order in orders.items():
            extended_predictor = Predictor(predictor.bundle)
            accuracies = []
            for count in DISTRACTOR_COUNTS:
                for index in order[:count]:
                    extended_predictor.add_class(words[index], word_vectors[index])
                results = extended_predictor.predict_many(features, mode="zsl")
                accuracies.append(100 * np.mean([result.nearest == name for result in results]))
            print_row(f"{name}, {order_name}", *accuracies)


def compare_novelty_spaces(
    predictor: Predictor, train_samples: Samples, test_samples: Samples
) -> None:
    """Print how well the Gaussian gate finds unseen samples in word space and in feature space."""
    labels = torch.from_numpy(np.unique(train_samples.labels, return_inverse=True)[1])
    feature_gate = GaussianGate.fit(torch.tensor(train_samples.features), labels, None)
    embedded = predictor.embed(predictor.batch_samples(test_samples.features), strict=True)
    seen_scores = {
        "word space": embedded.signals[:, SEEN_SCORE_INDEX],
        "feature space": feature_gate(torch.tensor(test_samples.features)).numpy(),
    }
    is_seen = np.isin(test_samples.labels, train_samples.labels)
    print_header("Gaussian detector", "Seen among the 100 most novel", "ROC area")
    for space, scores in seen_scores.items():
        seen_count = int(is_seen[np.argsort(scores)[:100]].sum())
        print_row(space, seen_count, compute_roc_auc(scores[is_seen], scores[~is_seen]))


def measure_unseen_pairs(train_samples: Samples, test_samples: Samples) -> None:
    """Print accuracies with other unseen pairs, omitting cat and truck, which have no samples."""
    names, vectors = read_vectors(CIFAR_WORD_VECTORS, sorted(set(train_samples.labels)))
    classes = dict(zip(names, vectors, strict=True))
    test_samples = filter_by_class(test_samples, names)
    print_header("Unseen pair, among the other 8 classes", *ACCURACY_COLUMNS.values())
    for pair in UNSEEN_PAIRS:
        run = train(train_samples, classes, method="cmt", unseen=pair, settings={"folds": 3})
        metrics = compute_metrics(export_predictor(run), test_samples)
        print_row(" and ".join(pair), *get_accuracies(metrics))


def main() -> None:
    """Print the accuracies of each case, then the analyses of the first."""
    train_samples = load_features(CIFAR_DIRECTORY / "train")
    test_samples = load_features(CIFAR_DIRECTORY / "test")
    predictors = []
    print_header("Cat and truck unseen", *ACCURACY_COLUMNS.values(), "Seen only", "Overall")
    for label, (method, settings, classes) in CASES.items():
        run = train(train_samples, classes, method=method, settings=settings)
        predictors.append(export_predictor(run))
        metrics = compute_metrics(predictors[-1], test_samples)
        print_row(label, *get_accuracies(metrics), metrics["seen_only"], metrics["accuracy"])
    sweep_gamma(predictors[0], test_samples)
    unseen_samples = filter_by_class(test_samples, set(train_samples.labels), invert=True)
    measure_distractors(predictors[0], unseen_samples)
    compare_novelty_spaces(predictors[0], train_samples, test_samples)
    measure_unseen_pairs(train_samples, test_samples)
