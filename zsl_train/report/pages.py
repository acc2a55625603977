"""Rendering of the templates. Jinja escapes every value, and a page may load no other resource."""

from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from zsl_runtime.bundle.summary import describe_sources
from zsl_runtime.evaluation.evaluator import Evaluation
from zsl_runtime.utils.files import PathLike, write_atomically
from zsl_train.report import analysis, plots, timeline


def _write_page(template_name: str, path: PathLike, context: Mapping[str, object]) -> None:
    environment = Environment(
        loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined
    )
    html = environment.get_template(template_name).render(context)
    write_atomically(path, html.encode(errors="replace"))


def write_evaluation(
    evaluation: Evaluation, path: PathLike, *, samples_name: str = "the given samples"
) -> None:
    """Write the HTML report of `evaluation`, which refers to its test set as `samples_name`."""
    metrics = evaluation.to_dict()
    manifest = evaluation.pipeline.manifest
    class_results = analysis.compute_class_results(evaluation)
    confusions = analysis.find_confusions(evaluation)
    refs = evaluation.samples.refs
    example_indices = {
        index for pair in confusions for index in pair.error_indices + pair.reference_indices
    }
    intensity_range = manifest.input.intensity_range or None
    thumbnails = {
        index: plots.create_thumbnail(refs[index], intensity_range)
        for index in example_indices
        if refs
    }
    has_h = metrics["h"] is not None
    context = {
        "metrics": metrics,
        "intervals": analysis.compute_bootstrap_intervals(evaluation),
        "manifest": manifest,
        "bank": evaluation.pipeline.bank,
        "descriptions": describe_sources(manifest.sources),
        "samples_name": samples_name,
        "advice": analysis.build_advice(metrics, class_results, confusions),
        "classes": class_results,
        "confusions": confusions,
        "thumbnails": thumbnails,
        "seen_unseen_plot": plots.plot_seen_unseen_curve(evaluation, metrics) if has_h else None,
        "novelty_plot": plots.plot_novelty_histogram(evaluation),
        "reliability_plot": plots.plot_reliability_diagram(evaluation) if class_results else None,
        "runs": evaluation.runs,
        "timelines": timeline.plot_timelines(
            evaluation.runs, evaluation.abnormality, evaluation.nearest == evaluation.labels
        ),
        "embedding_plot": plots.plot_embeddings(evaluation),
    }
    _write_page("evaluation.html", path, context)


def write_comparison(
    rows: Sequence[Mapping[str, Any]], path: PathLike, *, origin: Mapping[str, Any]
) -> None:
    """Write the HTML report of the `rows` and `origin` that `zsl_export.compare` returns."""
    fitted_rows = [row for row in rows if "error" not in row]
    context = {
        "rows": fitted_rows,
        "failed_rows": [row for row in rows if "error" in row],
        "origin": origin,
        "fit_time_plot": plots.plot_accuracy_against_cost(
            fitted_rows, "fit_seconds", "Seconds to validate and fit"
        ),
        "prediction_time_plot": plots.plot_accuracy_against_cost(
            fitted_rows, "microseconds", "Microseconds a sample, after the encoder"
        ),
    }
    _write_page("comparison.html", path, context)
