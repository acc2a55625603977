"""`zsl adapt`: transductive adaptation of a bundle's unseen classes."""

from collections.abc import Callable
from typing import Annotated, Literal

from typer import Exit, Option

from zsl_cli.options import (
    BUNDLE_SUFFIXES,
    DeviceOption,
    DropTextEncoderOption,
    EncodingOption,
    InputsArgument,
    ModelArgument,
    OutputBundleOption,
    SheetOption,
    ThreadsOption,
    validate_output_path,
)
from zsl_cli.output import EXIT_PARTIAL_FAILURE, print_result
from zsl_runtime import Predictor
from zsl_runtime.backends.head import EmbeddedBatch
from zsl_runtime.bundle.class_bank import ClassBank
from zsl_runtime.classes.adaptation import adapt_classes
from zsl_runtime.inference.pipeline import Pipeline
from zsl_runtime.readers.options import ReadOptions
from zsl_runtime.utils.files import lock_output
from zsl_runtime.utils.names import format_names

AdaptationMethod = Literal["default", "dmap", "hypergraph"]


def adapt_model(
    model_path: ModelArgument,
    input_paths: InputsArgument,
    output_path: OutputBundleOption,
    method: Annotated[
        AdaptationMethod, Option(help="dmap and hypergraph need zsl's [train] extra.")
    ] = "default",
    drop_text_encoder: DropTextEncoderOption = False,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    encoding: EncodingOption = "utf-8",
    sheet: SheetOption = None,
) -> None:
    """Fit the unseen classes to unlabelled field data.

    Example: zsl adapt model.zsl field-photos --out adapted.zsl
    """
    validate_output_path(output_path, BUNDLE_SUFFIXES)
    with lock_output(output_path):
        adaptation_fn = _load_adaptation_fn(method)
        predictor = Predictor(model_path, device, threads=threads)
        batches = predictor.batch_files(input_paths, ReadOptions(encoding, sheet))
        embedded = predictor.embed(batches, strict=False)
        adapted_names = predictor.adapt_to(embedded, adaptation_fn)
        predictor.save(output_path, drop_text_encoder=drop_text_encoder)
    print_result(
        f"Wrote {output_path}. Classes adapted to {len(embedded.embeddings)} samples: "
        f"{format_names(adapted_names) or 'none'}."
    )
    if embedded.errors:
        raise Exit(EXIT_PARTIAL_FAILURE)


def _load_adaptation_fn(method: AdaptationMethod) -> Callable[[Pipeline, EmbeddedBatch], ClassBank]:
    if method == "default":
        return adapt_classes
    from zsl_train.analysis.transduction import adapt_by_dmap, adapt_by_hypergraph

    return adapt_by_dmap if method == "dmap" else adapt_by_hypergraph
