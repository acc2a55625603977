"""`export`: from a run to a checked bundle, or from a bundle to a single graph."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import nn

from zsl_export.graphs.single_graph import write_single_graph
from zsl_export.graphs.tracing import trace_head, trace_text_encoder
from zsl_export.optimization.calibration_data import TrainingImages
from zsl_export.optimization.config import SearchConfig
from zsl_export.optimization.result import CandidateResult
from zsl_export.optimization.search import EncoderSearch
from zsl_export.parity import check_parity
from zsl_export.quantization.convert import build_float_graph
from zsl_runtime.backends.loading import create_self_test_pixels
from zsl_runtime.backends.sessions import OnnxSession, import_onnxruntime
from zsl_runtime.bundle.archive import Bundle, serialize_array
from zsl_runtime.bundle.manifest import InputSpec
from zsl_runtime.errors import InputError
from zsl_runtime.readers.sample_ref import SampleRef
from zsl_runtime.utils.files import PathLike, atomic_output, lock_output
from zsl_train.devices import select_device
from zsl_train.encoders.text import DEFAULT_TEXT_ENCODER, TextModel, load_text_model
from zsl_train.run import Run

log = logging.getLogger(__name__)

_PARITY_IMAGE_COUNT = 16


@dataclass(frozen=True)
class Export:
    """The result of `export`.

    Attributes:
        path: The file that was written.
        candidates: Every candidate encoder that was evaluated, in order.
        selected: The candidate in the bundle, or None if it holds the encoder as it was trained.
    """

    path: Path
    candidates: list[CandidateResult] = field(default_factory=list)
    selected: CandidateResult | None = None


@torch.no_grad()
def export(
    run: Run | PathLike,
    out: PathLike,
    *,
    optimize: str | None = None,
    max_drop: float = 1.0,
    samples: PathLike | None = None,
    unlabelled: PathLike | None = None,
    with_text_encoder: bool = False,
    device: str = "auto",
    search_config: SearchConfig | None = None,
) -> Export:
    """Write a run as a bundle, or a bundle as a single ONNX graph.

    Args:
        run: A run or its directory; or a `.zsl` file, if `out` ends in `.onnx`.
        out: The file to write.
        optimize: "cpu" or "gpu" searches for a faster image encoder. "cpu" needs a run with
            validation folds; without them, "gpu" compares features in place of accuracy.
            "int8" is the one candidate of "cpu" that keeps the input size, and is quick to try.
        max_drop: The points of validation H that a faster encoder may lose.
        samples: The training images' present location, if they have moved.
        unlabelled: A directory or table of images from the field, which need no labels. They
            tighten the accuracy check of `optimize`, and are distilled on.
        with_text_encoder: Include the text encoder, so that the runtime can add classes by text.
        device: Where PyTorch works during the search.
        search_config: Which candidates the search tries.

    Raises:
        InputError: If an argument is invalid, or a training image is missing or has changed.
        ParityError: If the result disagrees with its source. `out` is then left unchanged.
    """
    import_onnxruntime()
    output_path = Path(out)
    _validate_arguments(run, output_path, optimize, max_drop)
    if unlabelled is not None and not optimize:
        raise InputError("--unlabelled needs --optimize.")
    with lock_output(out):
        return _write_export(
            run,
            output_path,
            optimize=optimize,
            max_drop=max_drop,
            samples=samples,
            unlabelled=unlabelled,
            with_text_encoder=with_text_encoder,
            device=device,
            search_config=search_config,
        )


def _write_export(
    run: Run | PathLike,
    output_path: Path,
    *,
    optimize: str | None,
    max_drop: float,
    samples: PathLike | None,
    unlabelled: PathLike | None,
    with_text_encoder: bool,
    device: str,
    search_config: SearchConfig | None,
) -> Export:
    if not isinstance(run, Run):
        if Path(run).is_file():
            write_single_graph(Bundle.load(run), output_path)
            return Export(output_path)
        run = Run.load(run)

    text_model = _load_text_model(run) if with_text_encoder else None
    files = _build_text_files(text_model) if text_model else {}
    result = Export(output_path)
    encoder: nn.Module | None = None
    parity_images: list[SampleRef] = []
    if run.encoder is not None:
        images = TrainingImages(
            run, samples, select_device(device if optimize else "cpu"), unlabelled
        )
        parity_images = images.select_evenly(_PARITY_IMAGE_COUNT)
        search = _search_encoders(images, optimize, max_drop, search_config) if optimize else None
        if search and search.best:
            result = Export(output_path, search.results, search.best.result)
            run = search.recalibrate_run(search.best)
            encoder = search.best.encoder
            graph = search.best.graph
        else:
            result = Export(output_path, search.results if search else [])
            encoder = images.load_encoder()
            graph = build_float_graph(encoder)
        files |= _build_encoder_files(graph, run.manifest.input)
    elif optimize:
        log.warning("This model has no image encoder, so there is nothing to optimise.")
    files |= trace_head(run.head, run.parity_features, run.descriptions)
    with atomic_output(output_path) as temporary_path:
        bundle = Bundle(run.manifest, run.build_bank(), files, np.unique(run.fingerprints))
        bundle.save(temporary_path)
        check_parity(temporary_path, run, encoder, parity_images, text_model)
    return result


def _validate_arguments(
    run: Run | PathLike, output_path: Path, optimize: str | None, max_drop: float
) -> None:
    if optimize not in (None, "cpu", "int8", "gpu"):
        raise InputError(f"--optimize must be cpu, int8 or gpu, not {optimize!r}.")
    if not max_drop >= 0:  # also rejects NaN
        raise InputError(f"--max-drop must be at least 0, not {max_drop}.")
    if output_path.is_dir():
        raise InputError(f"{output_path} is a directory. Name a file, such as model.zsl.")
    reads_bundle = not isinstance(run, Run) and Path(run).is_file()
    writes_single_graph = output_path.suffix.lower() == ".onnx"
    if reads_bundle != writes_single_graph or (reads_bundle and optimize):
        raise InputError(
            "Export takes two steps: `zsl export RUN --out model.zsl [--optimize cpu]`, and then, "
            "for other languages, `zsl export model.zsl --out model.onnx`."
        )


def _search_encoders(
    images: TrainingImages, target: str, max_drop: float, config: SearchConfig | None
) -> EncoderSearch:
    search = EncoderSearch(images, max_drop, config or SearchConfig())
    if target == "cpu":
        search.search_cpu()
    elif target == "int8":
        search.search_int8()
    else:
        search.search_gpu()
    return search


def _build_encoder_files(graph: bytes, spec: InputSpec) -> dict[str, bytes]:
    """Return the encoder's bundle members, with the CPU's output that a GPU must reproduce."""
    files = {"encoder.onnx": graph}
    if spec.supports_gpu:
        session = OnnxSession(graph, "The encoder")
        (expected,) = session(pixels=create_self_test_pixels(spec.image_size))
        files["self_test.npy"] = serialize_array(expected)
    return files


def _load_text_model(run: Run) -> TextModel:
    if not any(source.text_encoder for source in run.manifest.sources):
        raise InputError("This run uses no pretrained text encoder, so there is none to include.")
    return load_text_model(run.record.text_encoder or DEFAULT_TEXT_ENCODER)


def _build_text_files(model: TextModel) -> dict[str, bytes]:
    return {"text_encoder.onnx": trace_text_encoder(model), "tokenizer.json": model.tokenizer}
