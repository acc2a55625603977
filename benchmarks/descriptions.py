"""The default method on CUB's photos, with each kind of description."""

from itertools import product
from pathlib import Path

from benchmarks.common import (
    ACCURACY_COLUMNS,
    CUB_ARTICLES,
    CUB_ATTRIBUTES,
    CUB_DIRECTORY,
    CUB_SAMPLES,
    WORK_DIRECTORY,
    compute_metrics,
    export_predictor,
    get_accuracies,
    load_features,
    load_text_split,
    print_header,
    print_row,
)
from zsl_train import train


def _write_class_names() -> Path:
    path = WORK_DIRECTORY / "names.txt"
    path.write_text("\n".join(sorted(article.stem for article in CUB_ARTICLES.glob("*.txt"))))
    return path


def proposed_split() -> None:
    """Print the accuracies on the proposed split."""
    names_path = _write_class_names()
    train_samples = load_features(CUB_SAMPLES, "train")
    test_samples = load_features(CUB_SAMPLES, "test")
    cases = {
        "Attributes": [CUB_ATTRIBUTES],
        "Sentence vectors": [CUB_DIRECTORY / "xlsa17" / "sent_splits.mat"],
        "Names alone": [names_path],
        "Attributes, articles and names": [CUB_ATTRIBUTES, CUB_ARTICLES, names_path],
    }
    print_header("Descriptions", *ACCURACY_COLUMNS.values())
    for label, classes in cases.items():
        predictor = export_predictor(train(train_samples, classes))
        print_row(label, *get_accuracies(compute_metrics(predictor, test_samples)))


def text_splits() -> None:
    """Print the accuracies from articles on the easy and the hard split."""
    cases = {
        "Articles": ([CUB_ARTICLES], None),
        "Articles, also through MiniLM": ([CUB_ARTICLES], "sentence-transformers/all-MiniLM-L6-v2"),
        "Articles and names": ([CUB_ARTICLES, _write_class_names()], None),
    }
    print_header("Descriptions", *ACCURACY_COLUMNS.values())
    for (label, (classes, text_encoder)), split in product(cases.items(), ("easy", "hard")):
        train_samples, test_samples = load_text_split(split)
        predictor = export_predictor(train(train_samples, classes, text_encoder=text_encoder))
        metrics = compute_metrics(predictor, test_samples)
        print_row(f"{label}, {split} split", *get_accuracies(metrics))


def main() -> None:
    """Run every part."""
    proposed_split()
    text_splits()
