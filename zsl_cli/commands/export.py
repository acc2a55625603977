"""`zsl export`: convert a run to a bundle, or a bundle to a single ONNX graph."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from zsl_cli.options import JsonOption, TorchDeviceOption, validate_output_path
from zsl_cli.output import print_json, print_result, print_table
from zsl_runtime.utils.files import lock_output

if TYPE_CHECKING:
    from zsl_export.optimization.accuracy_drop import AccuracyDrop
    from zsl_export.optimization.result import CandidateResult

_CANDIDATE_HEADER = (
    "encoder",
    "ms on one core",
    "measured drop",
    "expected drop",
    "90% upper bound",
    "result",
)


def export_model(
    run_path: Annotated[
        Path, Argument(metavar="RUN", help="A run directory, or a bundle to convert to .onnx.")
    ],
    output_path: Annotated[
        Path, Option("--out", help="model.zsl, or model.onnx for a single graph.")
    ],
    optimize: Annotated[
        Literal["cpu", "int8", "gpu"] | None,
        Option(help="Search for a faster encoder. int8 is a short search for a CPU."),
    ] = None,
    max_drop: Annotated[
        float, Option(min=0, help="The maximum drop in validation H, in points, for --optimize.")
    ] = 1.0,
    samples_path: Annotated[
        Path | None, Option("--samples", help="The training images, if they have moved.")
    ] = None,
    unlabelled_path: Annotated[
        Path | None,
        Option("--unlabelled", help="Field images, with which --optimize can gain more speed."),
    ] = None,
    with_text_encoder: Annotated[
        bool, Option("--with-text-encoder", help="Let the runtime add classes by name or text.")
    ] = False,
    device: TorchDeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Write a run as one file that runs without PyTorch.

    Example: zsl export run --out model.zsl --optimize cpu
    """
    validate_output_path(output_path, [".zsl", ".onnx"], [run_path])
    with lock_output(output_path):
        from zsl_export import export

        result = export(
            run_path,
            output_path,
            optimize=optimize,
            max_drop=max_drop,
            samples=samples_path,
            unlabelled=unlabelled_path,
            with_text_encoder=with_text_encoder,
            device=device,
        )
        megabytes = output_path.stat().st_size / 1e6
    if as_json:
        print_json(
            {"megabytes": megabytes, "attempts": result.candidates, "chosen": result.selected}
        )
        return
    _print_candidates(result.candidates, result.selected, max_drop)
    print_result(f"Wrote {output_path} ({megabytes:.1f} MB), and checked it.")


def _print_candidates(
    candidates: list["CandidateResult"], selected: "CandidateResult | None", max_drop: float
) -> None:
    rows = []
    for candidate in candidates:
        if candidate.drop:
            rows.append(_create_candidate_row(candidate, candidate.drop, selected))
        else:
            print_result(
                f"{candidate.name} is {'selected' if candidate.passed else 'rejected'}: its "
                f"features have a cosine similarity of at least {candidate.min_cosine:.5f} to "
                "fp32's. This run has no validation folds on which to measure a drop in H."
            )
    print_table(rows, header=_CANDIDATE_HEADER)
    if rows and not selected:
        print_result(
            f"No faster encoder is within max_drop ({max_drop:g} points of H), "
            "so the encoder is unchanged."
        )


def _create_candidate_row(
    candidate: "CandidateResult", drop: "AccuracyDrop", selected: "CandidateResult | None"
) -> list[object]:
    if candidate == selected:
        status = "selected"
    elif candidate.passed:
        status = "slower"
    else:
        status = "exceeds max_drop"
    return [
        candidate.name,
        candidate.milliseconds,
        round(drop.measured, 2),
        round(drop.expected, 2),
        round(drop.upper_bound, 2),
        status,
    ]
