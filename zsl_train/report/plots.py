"""The plots and thumbnails of the reports. Each function returns a data URI."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from zsl_runtime.evaluation.evaluator import Evaluation
from zsl_runtime.metrics import compute_reliability_bins
from zsl_runtime.preprocessing.images import load_pixels
from zsl_runtime.readers.sample_ref import SampleRef

SEEN_COLOR = "#0072b2"
UNSEEN_COLOR = "#d55e00"
NEUTRAL_COLOR = "#555555"
_THUMBNAIL_SIZE = 128
_MIN_TSNE_SAMPLES = 12
_MAX_TSNE_SAMPLES = 1500
_MAX_TSNE_CLASSES = 300


def _encode_data_uri(image_format: str, buffer: io.BytesIO) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def create_figure(
    x_label: str, y_label: str, size: tuple[float, float] = (4.8, 3.6)
) -> tuple[Figure, Axes]:
    """Return a figure with one labelled pair of axes. `size` is in inches."""
    figure = Figure(size, layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def render_figure(figure: Figure) -> str:
    """Return the data URI of `figure` as a PNG, with a legend if it has labels."""
    (axes,) = figure.axes
    handles, _ = axes.get_legend_handles_labels()
    if handles:
        axes.legend(frameon=False, fontsize="small")
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=170, metadata={"Software": None})
    return _encode_data_uri("png", buffer)


def _group_samples_by_status(evaluation: Evaluation) -> list[tuple[str, str, np.ndarray]]:
    """Return the name, colour and mask of the seen, unseen and unlisted samples, where present."""
    is_listed = evaluation.labels >= 0
    is_seen = is_listed & evaluation.pipeline.bank.seen[evaluation.labels]
    groups = [
        ("seen", SEEN_COLOR, is_seen),
        ("unseen", UNSEEN_COLOR, is_listed & ~is_seen),
        ("not listed", NEUTRAL_COLOR, ~is_listed),
    ]
    return [(name, color, mask) for name, color, mask in groups if mask.any()]


def create_thumbnail(ref: SampleRef, intensity_range: tuple[float, float] | None = None) -> str:
    """Return a small JPEG of an image, cropped as for the encoder."""
    buffer = io.BytesIO()
    pixels = load_pixels(ref, _THUMBNAIL_SIZE, intensity_range)
    Image.fromarray(pixels).save(buffer, "JPEG", quality=80)
    return _encode_data_uri("jpeg", buffer)


def plot_seen_unseen_curve(evaluation: Evaluation, metrics: Mapping[str, Any]) -> str:
    """Plot seen against unseen accuracy over all γ, and mark the operating point in `metrics`."""
    _, seen_accuracy, unseen_accuracy = evaluation.get_margins().compute_curve()
    figure, axes = create_figure("Unseen accuracy, %", "Seen accuracy, %")
    axes.fill_between(100 * unseen_accuracy, 100 * seen_accuracy, color=SEEN_COLOR, alpha=0.1)
    axes.plot(100 * unseen_accuracy, 100 * seen_accuracy, color=SEEN_COLOR)
    axes.plot(metrics["unseen"], metrics["seen"], "o", color=UNSEEN_COLOR)
    axes.annotate(
        f"γ = {metrics['gamma']:.3g}",
        xy=(metrics["unseen"], metrics["seen"]),
        xytext=(-60, -16),
        textcoords="offset points",
    )
    axes.set(xlim=(0, 101), ylim=(0, 101))
    return render_figure(figure)


def plot_novelty_histogram(evaluation: Evaluation) -> str:
    """Plot the novelty of seen, unseen and unlisted samples, and the rejection threshold."""
    figure, axes = create_figure("Novelty", "Density")
    low, high = np.percentile(evaluation.novelty, [0.5, 99.5])
    for name, color, mask in _group_samples_by_status(evaluation):
        axes.hist(
            evaluation.novelty[mask].clip(low, high),
            bins=40,
            range=(low, high + 1e-3),
            density=True,
            color=color,
            alpha=0.5,
            label=name,
        )
    threshold = evaluation.pipeline.get_rule("gzsl").novelty_threshold
    if np.isfinite(threshold):
        axes.axvline(threshold, color="black", linestyle="--", label="threshold")
    return render_figure(figure)


def plot_reliability_diagram(evaluation: Evaluation) -> str:
    """Plot accuracy against confidence. A marker's area grows with its bin's sample count."""
    is_listed = evaluation.labels >= 0
    is_correct = evaluation.nearest == evaluation.labels
    fractions, confidences, accuracies = compute_reliability_bins(
        evaluation.confidence[is_listed], is_correct[is_listed]
    )
    figure, axes = create_figure("Confidence", "Accuracy")
    axes.plot([0, 1], [0, 1], color=NEUTRAL_COLOR, linewidth=0.8, linestyle="--")
    axes.scatter(confidences, accuracies, s=12 + 500 * fractions, color=SEEN_COLOR, alpha=0.8)
    return render_figure(figure)


def plot_embeddings(evaluation: Evaluation) -> str | None:
    """Plot a t-SNE of samples and prototypes; None if there are too few samples or dimensions."""
    if len(evaluation.labels) < _MIN_TSNE_SAMPLES:
        return None
    # Some methods append a constant for a bias term, which says nothing of where a class lies.
    is_varying = evaluation.embeddings.std(axis=0) > 1e-6
    if is_varying.sum() < 2:
        return None

    from sklearn.manifold import TSNE

    bank = evaluation.pipeline.bank
    indices = np.random.default_rng(0).permutation(len(evaluation.labels))[:_MAX_TSNE_SAMPLES]
    classes = np.empty(0, int)
    if evaluation.pipeline.manifest.rows_are_embeddings:
        classes = np.unique(evaluation.labels[evaluation.labels >= 0])[:_MAX_TSNE_CLASSES]
    prototypes = [bank.classes[index].rows.mean(axis=0) for index in classes]
    points = np.vstack([evaluation.embeddings[indices], *prototypes])[:, is_varying]
    tsne = TSNE(perplexity=min(30, len(points) / 4), max_iter=500, random_state=0)
    sample_points, prototype_points = np.split(tsne.fit_transform(points), [len(indices)])
    figure, axes = create_figure("", "", size=(7.5, 5.5))
    axes.axis("off")
    for name, color, mask in _group_samples_by_status(evaluation):
        x, y = sample_points[mask[indices]].T
        axes.scatter(x, y, s=9, color=color, alpha=0.5, linewidths=0, label=f"{name} samples")
    for name, color, mask in (
        ("seen", SEEN_COLOR, bank.seen[classes]),
        ("unseen", UNSEEN_COLOR, ~bank.seen[classes]),
    ):
        if mask.any():
            x, y = prototype_points[mask].T
            label = f"{name} prototypes"
            axes.scatter(
                x, y, s=60, color=color, marker="*", edgecolors="black", linewidths=0.4, label=label
            )
    return render_figure(figure)


def plot_accuracy_against_cost(
    rows: Sequence[Mapping[str, Any]], cost_key: str, cost_label: str
) -> str:
    """Plot each method's validation H against its `cost_key`, on a logarithmic axis."""
    figure, axes = create_figure(cost_label, "Validation H, %")
    axes.set_xscale("log")
    axes.margins(0.15)
    for row in rows:
        axes.plot(row[cost_key], row["h"], "o", color=SEEN_COLOR)
        axes.annotate(
            row["method"],
            xy=(row[cost_key], row["h"]),
            xytext=(4, 4),
            textcoords="offset points",
            fontsize=8,
        )
    return render_figure(figure)
