"""`zsl evaluate`: a bundle's metrics on labelled samples."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from zsl_cli.options import (
    REPORT_SUFFIXES,
    DeviceOption,
    EncodingOption,
    GammaOption,
    JsonOption,
    LabelColumnOption,
    MinConfidenceOption,
    ModelArgument,
    RejectRateOption,
    ReportOption,
    SamplesArgument,
    SheetOption,
    ThreadsOption,
    validate_output_path,
)
from zsl_cli.output import EXIT_PARTIAL_FAILURE, print_fields, print_json, print_message
from zsl_runtime import Predictor, evaluate
from zsl_runtime.utils.files import lock_output

_METRIC_LABELS = {
    "zsl": "ZSL: unseen classes, among themselves",
    "unseen": "U: unseen classes, among all",
    "seen": "S: seen classes, among all",
    "h": "H: harmonic mean of U and S",
    "ausuc": "AUSUC: area under the seen-unseen curve",
    "accuracy": "accuracy over all samples",
    "seen_only": "seen samples, among seen classes",
    "rejected_seen": "% of seen samples rejected as unknown",
    "rejected_unseen": "% of unseen samples rejected as unknown",
    "rejected_unlisted": "% of unlisted samples rejected as unknown",
    "precision": "precision: % correct, of samples not rejected",
    "coverage": "coverage: % of samples not rejected",
    "median_detection_delay": "median detection delay, in rows",
    "training_samples_left_out": "training samples skipped",
}


def evaluate_model(
    model_path: ModelArgument,
    samples_path: SamplesArgument,
    as_json: JsonOption = False,
    report_path: ReportOption = None,
    min_confidence: MinConfidenceOption = None,
    reject_rate: RejectRateOption = None,
    gamma: GammaOption = None,
    splits_path: Annotated[
        Path | None, Option("--splits", help="An xlsa17 splits file, if not att_splits.mat.")
    ] = None,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    encoding: EncodingOption = "utf-8",
    sheet: SheetOption = None,
    label_column: LabelColumnOption = None,
) -> None:
    """Measure accuracy on labelled samples. Labels that are not listed measure rejection.

    Example: zsl evaluate model.zsl test-photos --report report.html
    """
    validate_output_path(report_path, REPORT_SUFFIXES)
    with lock_output(report_path):
        if report_path:
            # Imported before the evaluation, so that a missing [train] extra fails at once.
            from zsl_train.report import write_evaluation
        predictor = Predictor(
            model_path,
            device,
            threads=threads,
            reject_rate=reject_rate,
            gamma=gamma,
            min_confidence=min_confidence,
        )
        evaluation = evaluate(
            predictor,
            samples_path,
            splits_file=splits_path,
            encoding=encoding,
            sheet=sheet,
            label_column=label_column,
        )
        for error in evaluation.errors:
            print_message(f"Skipped: {error}")
        if as_json:
            print_json(evaluation.to_dict())
        else:
            print_fields(evaluation.to_dict(), _METRIC_LABELS)
        if report_path:
            write_evaluation(evaluation, report_path, samples_name=samples_path.resolve().name)
            print_message(f"Wrote {report_path}.")
    if evaluation.errors:
        raise Exit(EXIT_PARTIAL_FAILURE)
