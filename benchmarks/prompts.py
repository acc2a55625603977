"""Default models beside SigLIP 2's plain prompts, on the same test photos."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from benchmarks.common import (
    CIFAR_DIRECTORY,
    CUB_ATTRIBUTES,
    CUB_SAMPLES,
    GROCERY_DIRECTORY,
    filter_by_class,
    load_features,
    print_header,
    print_row,
    read_cub_attributes,
)
from zsl_runtime.decision import DecisionRule
from zsl_runtime.metrics import Margins, compute_calibration_error
from zsl_runtime.readers.datasets import Samples, read_samples
from zsl_runtime.utils.words import humanize_name
from zsl_train import Run, train
from zsl_train.core.scoring import compute_class_scores
from zsl_train.data.dataset import MIN_SEEN_CLASSES
from zsl_train.encoders.extraction import extract_features
from zsl_train.encoders.image import DEFAULT_ENCODER, DEFAULT_VISION_LANGUAGE_ENCODER
from zsl_train.encoders.text import load_text_model

SIGLIP = DEFAULT_VISION_LANGUAGE_ENCODER
BOTH_ENCODERS = f"{SIGLIP},{DEFAULT_ENCODER}"
SAMPLE_PATHS = {
    "Grocery": GROCERY_DIRECTORY / "samples.csv",
    "CUB": CUB_SAMPLES,
    "CIFAR-10": CIFAR_DIRECTORY,
}
FEW_CLASS_COUNTS = (1, 3, 10)
DRAW_COUNT = 5
SMALL_JOB_COUNT = 20


@cache
def _load_test_samples(dataset_name: str, encoder: str) -> Samples:
    return extract_features(read_samples(SAMPLE_PATHS[dataset_name], "test"), encoder=encoder)


def _list_names(dataset_name: str) -> list[str]:
    return sorted(set(read_samples(SAMPLE_PATHS[dataset_name], "test").labels))


def _measure_prompts(dataset_name: str, seen_names: Sequence[str]) -> float:
    """Return the H of the best prompt, with no calibration."""
    samples = _load_test_samples(dataset_name, SIGLIP)
    names, labels = np.unique(samples.labels, return_inverse=True)
    prompts = [f"a photo of a {humanize_name(name)}.".lower() for name in names]
    scores = samples.features @ load_text_model(SIGLIP).create_encoder()(prompts).T
    margins = Margins.from_scores(scores, labels, np.isin(names, seen_names))
    return margins.compute_accuracies(0)["h"]


@torch.no_grad()
def _measure_run(
    run: Run, features: np.ndarray, labels: Sequence[str], seen_names: Sequence[str]
) -> dict[str, float]:
    """Return the accuracies of the run's head, with `seen_names` as the classes of S."""
    bank = run.build_bank()
    embeddings, signals = run.head.embed(torch.from_numpy(features))
    bank_inputs = map(torch.from_numpy, bank.graph_inputs.values())
    scores = compute_class_scores(run.head.method, embeddings, *bank_inputs)
    rule = DecisionRule.create(run.manifest.calibration, bank.seen, bank.score_bias, "gzsl")
    decisions = rule.decide(scores, signals.numpy())
    indices = np.array([bank.index[label] for label in labels])
    stacked = decisions.stacked[:, np.argsort(rule.candidates)]
    margins = Margins.from_scores(stacked, indices, np.isin(bank.names, seen_names))
    return margins.compute_accuracies(0) | {
        "error": compute_calibration_error(decisions.confidence, decisions.nearest == indices),
        "rejected": 100 * float(decisions.unknown.mean()),
    }


def _measure_on_test(run: Run, dataset_name: str, seen_names: Sequence[str]) -> dict[str, float]:
    assert run.encoder is not None
    samples = _load_test_samples(dataset_name, run.encoder.spec.name)
    return _measure_run(run, samples.features, samples.labels, seen_names)


def _print_cases(dataset_name: str, cases: dict[str, dict[str, Any]]) -> None:
    """Print a row for each case, which overrides arguments of `train`."""
    samples = read_samples(SAMPLE_PATHS[dataset_name], "train")
    seen_names = sorted(set(samples.labels))
    defaults = {"samples": samples, "classes": dict.fromkeys(_list_names(dataset_name))}
    print_header(dataset_name, "ZSL", "U", "S", "H", "Estimate", "Calibration error", "Rejected")
    print_row("Prompts alone", None, None, None, _measure_prompts(dataset_name, seen_names))
    for label, arguments in cases.items():
        run = train(**defaults | arguments)
        metrics = _measure_on_test(run, dataset_name, seen_names)
        accuracies = (metrics[key] for key in ("zsl", "unseen", "seen", "h"))
        estimate = run.manifest.validation.get("h")
        print_row(label, *accuracies, estimate, metrics["error"], metrics["rejected"])


def grocery() -> None:
    """Print the accuracies on shop photos."""
    cases: dict[str, dict[str, Any]] = {
        "No samples": {"samples": None},
        "Names": {},
        "The shop's descriptions": {"classes": GROCERY_DIRECTORY / "descriptions.csv"},
        "Names, DINOv2": {"encoder": DEFAULT_ENCODER},
    }
    _print_cases("Grocery", cases)


def cub() -> None:
    """Print the accuracies on birds."""
    classes = [CUB_ATTRIBUTES, dict.fromkeys(_list_names("CUB"))]
    cases: dict[str, dict[str, Any]] = {
        "Names": {},
        "Attributes and names, both encoders": {"classes": classes, "encoder": BOTH_ENCODERS},
    }
    _print_cases("CUB", cases)


def cifar() -> None:
    """Print the accuracies on CIFAR-10."""
    _print_cases("CIFAR-10", {"Names": {}})


def few_classes() -> None:
    """Print H with a few random seen classes of the shop photos; all the others are unseen."""
    samples = read_samples(SAMPLE_PATHS["Grocery"], "train")
    classes = dict.fromkeys(_list_names("Grocery"))
    print_header("Seen classes", "Prompts", "DINOv2", "Default", "Its smallest gain over both")
    for count in FEW_CLASS_COUNTS:
        rows = []
        for seed in range(DRAW_COUNT):
            rng = np.random.default_rng(seed)
            seen_names = rng.choice(sorted(set(samples.labels)), count, replace=False).tolist()
            subset = filter_by_class(samples, seen_names)
            row = [_measure_prompts("Grocery", seen_names)]
            for encoder in (DEFAULT_ENCODER, None):
                if encoder and count < MIN_SEEN_CLASSES:
                    row.append(0.0)
                else:
                    run = train(subset, classes, encoder=encoder)
                    row.append(_measure_on_test(run, "Grocery", seen_names)["h"])
            rows.append(row)
        table = np.array(rows)
        means = [mean or None for mean in table.mean(0)]
        print_row(count, *means, (table[:, 2] - table[:, :2].max(1)).min())


def meaningless_names() -> None:
    """Print the accuracies on shop photos whose classes are called SKU-1001 and so on."""
    names = np.random.default_rng(0).permutation(_list_names("Grocery"))
    codes = {name: f"SKU-{1001 + index}" for index, name in enumerate(names)}
    samples = read_samples(SAMPLE_PATHS["Grocery"], "train")
    labels = [codes[label] for label in samples.labels]
    print_header("Meaningless names", "U", "S", "H", "`text_weight`")
    for label, encoder in {"DINOv2": DEFAULT_ENCODER, "Default": None}.items():
        run = train((samples.paths, labels), dict.fromkeys(codes.values()), encoder=encoder)
        test_samples = _load_test_samples("Grocery", encoder or SIGLIP)
        test_labels = [codes[label] for label in test_samples.labels]
        metrics = _measure_run(run, test_samples.features, test_labels, labels)
        accuracies = (metrics[key] for key in ("unseen", "seen", "h"))
        print_row(label, *accuracies, run.record.settings.get("text_weight"))


def small_jobs() -> None:
    """Print the accuracies of random jobs of 4 seen and 2 unseen birds, by attributes."""
    attributes = read_cub_attributes()
    train_samples = load_features(CUB_SAMPLES, "train")
    test_samples = load_features(CUB_SAMPLES, "test")
    seen_pool = sorted(set(train_samples.labels))
    unseen_pool = sorted(set(attributes) - set(seen_pool))
    results = []
    for seed in range(SMALL_JOB_COUNT):
        rng = np.random.default_rng(seed)
        seen_names = rng.choice(seen_pool, 4, replace=False).tolist()
        names = seen_names + rng.choice(unseen_pool, 2, replace=False).tolist()
        run = train(
            filter_by_class(train_samples, seen_names), {name: attributes[name] for name in names}
        )
        samples = filter_by_class(test_samples, names)
        results.append(_measure_run(run, samples.features, samples.labels, seen_names))
    print_header("4 seen and 2 unseen birds", "Mean", "Minimum", "Maximum")
    for key in ("unseen", "seen", "h", "error", "rejected"):
        values = [metrics[key] for metrics in results]
        print_row(key, np.mean(values), np.min(values), np.max(values))


def main() -> None:
    """Run every part."""
    for part in (grocery, cub, cifar, few_classes, meaningless_names, small_jobs):
        part()
