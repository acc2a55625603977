"""`zsl compare`: validation metrics and costs of several methods."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from zsl_cli.options import (
    REPORT_SUFFIXES,
    ColumnsOption,
    EncoderOption,
    EncodingOption,
    FalseAlarmRateOption,
    ImageSizeOption,
    JsonOption,
    LabelColumnOption,
    NormalClassOption,
    OptionalClassesOption,
    PartsOption,
    ReportOption,
    SeedOption,
    SettingsOption,
    SheetOption,
    TextEncoderOption,
    TorchDeviceOption,
    UnseenOption,
    WindowOption,
    parse_columns,
    parse_settings,
    validate_output_path,
)
from zsl_cli.output import (
    EXIT_PARTIAL_FAILURE,
    print_json,
    print_message,
    print_result,
    print_table,
)
from zsl_runtime import InputError
from zsl_runtime.utils.files import lock_output

_COLUMN_LABELS = {
    "method": "method",
    "zsl": "ZSL",
    "unseen": "U",
    "seen": "S",
    "h": "H",
    "ausuc": "AUSUC",
    "hubness": "hubness",
    "fit_seconds": "fit s",
    "microseconds": "µs/sample",
    "bundle_mb": "MB",
}


def compare_methods(
    sample_paths: Annotated[
        list[Path], Argument(metavar="SAMPLES...", help="Labelled samples, as for `zsl train`.")
    ],
    class_paths: OptionalClassesOption = None,
    method_lists: Annotated[
        list[str] | None,
        Option(
            "--method",
            "--methods",
            metavar="NAME,NAME",
            help="By default, the methods that train quickly.",
        ),
    ] = None,
    report_path: ReportOption = None,
    encoder: EncoderOption = None,
    image_size: ImageSizeOption = None,
    parts: PartsOption = 0,
    text_encoder: TextEncoderOption = None,
    unseen: UnseenOption = None,
    settings: SettingsOption = None,
    device: TorchDeviceOption = "auto",
    seed: SeedOption = 0,
    as_json: JsonOption = False,
    encoding: EncodingOption = "utf-8",
    sheet: SheetOption = None,
    label_column: LabelColumnOption = None,
    columns: ColumnsOption = None,
    window: WindowOption = 1,
    false_alarm_rate: FalseAlarmRateOption = None,
    normal_class: NormalClassOption = None,
) -> None:
    """Validate several methods on the same features and folds.

    Example: zsl compare photos --classes classes.csv --method prototype,sae,ridge
    """
    validate_output_path(report_path, REPORT_SUFFIXES)
    with lock_output(report_path):
        from zsl_export import compare
        from zsl_train.report import write_comparison

        method_names = [name.strip() for names in method_lists or [] for name in names.split(",")]
        comparison = compare(
            sample_paths,
            class_paths or None,
            method_names,
            settings=parse_settings(settings),
            device=device,
            seed=seed,
            unseen=unseen or (),
            encoder=encoder,
            image_size=image_size,
            parts=parts,
            text_encoder=text_encoder,
            columns=parse_columns(columns),
            label_column=label_column,
            encoding=encoding,
            sheet=sheet,
            window=window,
            false_alarm_rate=false_alarm_rate,
            normal_class=normal_class,
        )
        errors = [f"{row['method']}: {row['error']}" for row in comparison.rows if "error" in row]
        if len(errors) == len(comparison.rows):
            raise InputError(errors[0])
        if as_json:
            print_json(comparison.rows)
        else:
            print_table(
                (
                    [row[key] for key in _COLUMN_LABELS]
                    for row in comparison.rows
                    if "error" not in row
                ),
                header=list(_COLUMN_LABELS.values()),
            )
            _print_baselines(comparison.rows[0])
        if report_path:
            write_comparison(comparison.rows, report_path, origin=comparison.origin)
    if errors:
        print_message("\n".join(errors))
        raise Exit(EXIT_PARTIAL_FAILURE)


def _print_baselines(metrics: Mapping[str, float]) -> None:
    if "prompts_h" in metrics:
        print_result(
            f"Prompts alone: ZSL {metrics['prompts_zsl']:.1f}, H {metrics['prompts_h']:.1f}."
        )
    print_result(f"Chance: ZSL {metrics['chance_zsl']:.1f}, H {metrics['chance_h']:.1f}.")
