"""`zsl train`: fit a method and write a run directory."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from zsl_cli.options import (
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
    SeedOption,
    SettingsOption,
    SheetOption,
    TextEncoderOption,
    TorchDeviceOption,
    UnseenOption,
    WindowOption,
    parse_columns,
    parse_settings,
)
from zsl_cli.output import EXIT_PARTIAL_FAILURE, print_json, print_result, print_table
from zsl_runtime.bundle.manifest import Manifest
from zsl_runtime.bundle.run_directory import lock_run_directory
from zsl_runtime.utils.names import format_names


def train_model(
    output_directory: Annotated[Path, Option("--out", help="The run directory to write.")],
    sample_paths: Annotated[
        list[Path] | None,
        Argument(
            metavar="[SAMPLES]...",
            help="A directory with a subdirectory for each class, a table, an .npz or a .mat. "
            "Sensor tables may be several. Classes with names or texts need no photos.",
        ),
    ] = None,
    class_paths: OptionalClassesOption = None,
    method: Annotated[
        str,
        Option(
            help="auto, prototype, prompts, signature, sensor, sae, eszsl, ridge, dap, cmt, "
            "rkt, transfer-increment, fdat, dmap, vit-zsl, gazsl, gdan or relation."
        ),
    ] = "auto",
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
    """Learn from samples of some classes and descriptions of all.

    Example: zsl train photos --classes classes.csv --out run
    """
    # Under torchrun, only rank 0 writes. `train` locks too, but only after the slow torch import.
    is_writer = os.environ.get("RANK", "0") == "0"
    with lock_run_directory(output_directory if is_writer else None):
        from zsl_train import train

        run = train(
            sample_paths or None,
            class_paths or None,
            output_directory,
            method=method,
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
    manifest = run.manifest
    unseen_names = [info.name for info in manifest.classes if not info.seen]
    if as_json:
        print_json(
            {
                "method": manifest.method,
                "unseen_classes": unseen_names,
                "validation": manifest.validation,
                "settings": run.record.settings,
                "errors": len(run.unreadable),
            }
        )
    else:
        seen_count = len(manifest.classes) - len(unseen_names)
        print_result(
            f"Trained {manifest.method!r} on {len(run.labels)} samples of {seen_count} classes, "
            f"in {output_directory}."
        )
        print_result(
            f"Unseen classes: {format_names(unseen_names) or 'none yet; see `zsl classes add`'}."
        )
        _print_validation_metrics(manifest, unseen_count=len(unseen_names))
    if run.unreadable:
        raise Exit(EXIT_PARTIAL_FAILURE)


def _print_validation_metrics(manifest: Manifest, unseen_count: int) -> None:
    metrics = manifest.validation
    if not metrics:
        print_result(
            "An estimate of accuracy needs samples of 3 classes. `zsl evaluate` measures it on "
            "labelled photos, and `zsl calibrate` fits confidence and rejection to them."
        )
        return
    candidate_count = int(metrics["unseen_candidates"])

    def format_row(label: str, key: str) -> list[str]:
        chance = metrics["chance_zsl" if key == "zsl" else "chance_h"]
        values = [metrics[key], metrics.get(f"prompts_{key}"), chance]
        return [f"  {label}", *(f"{value:.1f}%" for value in values if value is not None)]

    rows = [
        format_row("unseen classes, among themselves", "zsl"),
        format_row("unseen classes, among all", "unseen"),
        format_row("seen classes, among all", "seen"),
        format_row("H, the harmonic mean of those two", "h"),
    ]
    if candidate_count <= 1:  # a choice among one class is always correct
        rows[0][1:] = ["needs 2 unseen classes"] + [""] * (len(rows[0]) - 2)
    elif metrics["folds"] > 1:
        rows[0][1] += f" (±{metrics['zsl_deviation']:.1f} between folds)"
    print_result(f"Validation accuracy, with {candidate_count} classes unseen at a time:")
    baselines = ["prompts alone", "chance"] if "prompts_h" in metrics else ["chance"]
    print_table(rows, header=["", "this model", *baselines])
    if unseen_count > candidate_count:
        print_result(
            f"Choosing among {unseen_count} unseen classes is harder: expect lower accuracy."
        )
