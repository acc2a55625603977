"""`zsl calibrate`: refit a bundle's γ, confidence and thresholds to labelled field samples."""

from typing import Annotated

from typer import Exit, Option

from zsl_cli.options import (
    BUNDLE_SUFFIXES,
    DeviceOption,
    DropTextEncoderOption,
    EncodingOption,
    JsonOption,
    LabelColumnOption,
    ModelArgument,
    OutputBundleOption,
    SamplesArgument,
    SheetOption,
    ThreadsOption,
    validate_output_path,
)
from zsl_cli.output import (
    EXIT_PARTIAL_FAILURE,
    print_json,
    print_message,
    print_result,
    print_table,
)
from zsl_runtime import Predictor
from zsl_runtime.evaluation.evaluator import read_labeled_samples
from zsl_runtime.readers.options import ReadOptions
from zsl_runtime.results import CalibrationReport
from zsl_runtime.utils.files import lock_output

_METRIC_LABELS = {
    "min_confidence": "minimum confidence",
    "h": "H",
    "rejected_listed": "% of listed samples rejected as unknown",
    "rejected_unlisted": "% of unlisted samples rejected as unknown",
}


def calibrate_model(
    model_path: ModelArgument,
    samples_path: SamplesArgument,
    output_path: OutputBundleOption,
    precision: Annotated[
        float | None,
        Option(metavar="P", help="The fraction of answers other than unknown that must be right."),
    ] = None,
    false_alarm_rate: Annotated[
        float | None,
        Option(
            metavar="RATE",
            help="The fraction of listed classes' samples that may be rejected; for a fault "
            "monitor, of normal rows that may raise an alarm.",
        ),
    ] = None,
    as_json: JsonOption = False,
    drop_text_encoder: DropTextEncoderOption = False,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    encoding: EncodingOption = "utf-8",
    sheet: SheetOption = None,
    label_column: LabelColumnOption = None,
) -> None:
    """Refit gamma, confidence and thresholds to a few labelled field samples.

    Example: zsl calibrate model.zsl field-photos --precision 0.95 --out calibrated.zsl
    """
    validate_output_path(output_path, BUNDLE_SUFFIXES)
    with lock_output(output_path):  # before loading, as the output may be the model itself
        predictor = Predictor(model_path, device, threads=threads)
        options = ReadOptions(encoding, sheet, label_column=label_column)
        samples = read_labeled_samples(predictor, samples_path, None, options=options)
        report = predictor.calibrate(
            samples, samples.labels, precision=precision, false_alarm_rate=false_alarm_rate
        )
        predictor.save(output_path, drop_text_encoder=drop_text_encoder)
    for error in report.errors:
        print_message(f"Skipped: {error}")
    if as_json:
        print_json(report)
    else:
        _print_report(report)
        print_result(f"Wrote {output_path}. Evaluate it on other samples than these.")
    if report.errors:
        raise Exit(EXIT_PARTIAL_FAILURE)


def _print_report(report: CalibrationReport) -> None:
    print_result(
        f"Used {report.sample_count} samples, {report.unlisted_count} of them of unlisted classes. "
        f"Skipped {report.skipped_count} that were repeats or that the model was fitted on."
    )
    rows = []
    for key, before in report.before.items():
        values = [before, report.after[key]]
        if values != [None, None]:
            label = _METRIC_LABELS.get(key, key.replace("_", " "))
            rows.append([label, *("none" if value is None else value for value in values)])
    print_table(rows, header=["on these samples", "before", "after"])
