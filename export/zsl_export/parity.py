"""The parity check: a written bundle must agree with PyTorch, on real samples if there are any."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity

from zsl_runtime.bundle.class_bank import reduce_class_scores
from zsl_runtime.errors import ZslError
from zsl_runtime.inference.pipeline import Pipeline
from zsl_runtime.predictor import Predictor
from zsl_runtime.preprocessing.images import ImagePreprocessor
from zsl_runtime.readers.sample_ref import SampleRef
from zsl_train.encoders.extraction import load_pixel_batches
from zsl_train.encoders.text import TextModel
from zsl_train.run import Run

_TOLERANCE = 2e-3  # relative to the range of a row
# Rounding may flip a method's discrete decisions, so 1 row in this many is ignored.
_ROWS_PER_OUTLIER = 16
# The accuracy check evaluates a quantised encoder. These only confirm that it is the same encoder.
_MIN_COSINE = {"fp32": 0.9999, "fp16": 0.995, "int8": 0.8}
_ENTRY_COUNT = 8
_TEXT_COUNT = 3


class ParityError(ZslError):
    """An exported model does not compute what its source does."""


def _check_close(output_name: str, actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the largest relative error of a row, outliers aside, or raise ParityError."""
    actual = actual.reshape(len(actual), -1)
    expected = expected.reshape(len(expected), -1)
    if actual.shape != expected.shape:
        raise ParityError(
            f"The bundle's {output_name} have the shape {actual.shape}, not {expected.shape}."
        )
    row_scales = np.ptp(expected, axis=1) + 0.05 * np.abs(expected).max(axis=1) + 1e-6
    errors = np.nan_to_num(np.abs(actual - expected).max(axis=1) / row_scales, nan=np.inf)
    error = float(np.sort(errors)[-1 - len(errors) // _ROWS_PER_OUTLIER])
    if not error <= _TOLERANCE:
        raise ParityError(
            f"The bundle's {output_name} differ from PyTorch's by {error:.2g} of their range, "
            f"which exceeds the tolerance of {_TOLERANCE}, so it was not written. This is a bug "
            "in zsl, in PyTorch's exporter or in onnxruntime."
        )
    return error


def _check_encoder(pipeline: Pipeline, encoder: nn.Module, images: Sequence[SampleRef]) -> Tensor:
    """Return the bundle's features of `images`, or raise ParityError."""
    spec = pipeline.manifest.input
    preprocessor = ImagePreprocessor(spec.image_size, spec.intensity_range or None)
    pixels = next(load_pixel_batches(images, preprocessor, len(images)))
    rows = [
        pipeline.encoder.encode(image.numpy(), low_latency=True).refine_all()
        for image in pixels.split(1)
    ]
    features = torch.from_numpy(np.concatenate(rows))
    cosine = float(cosine_similarity(features, encoder.cpu()(pixels)).mean())
    if not cosine >= _MIN_COSINE[spec.precision]:
        raise ParityError(
            f"The bundle's encoder disagrees with PyTorch's: their cosine similarity is "
            f"{cosine:.4f}, and the minimum for {spec.precision} is {_MIN_COSINE[spec.precision]}."
        )
    return features


def _check_text_encoder(pipeline: Pipeline, text_model: TextModel) -> None:
    source = next(source for source in pipeline.manifest.sources if source.text_encoder)
    texts = pipeline.bank.names[:_TEXT_COUNT]
    actual = pipeline.head.get_text_encoder(source)(texts)
    _check_close("text vectors", actual, text_model.create_encoder(source.text_encoder)(texts))


def _check_head(pipeline: Pipeline, run: Run, features: Tensor) -> float:
    """Check `embed`, `entry`, `teach` and `score`, and return the error of the scores."""
    embeddings, signals = run.head.embed(features)
    actual_embeddings, actual_signals = pipeline.head.embed(features.numpy())
    _check_close("signals", actual_signals, signals.numpy())

    descriptions = run.descriptions[-_ENTRY_COUNT:]
    entries = run.head.entry(descriptions)
    _check_close("class entries", pipeline.head.entry(descriptions.numpy()), entries.numpy())

    teach_inputs = (entries[:1], embeddings[:1], torch.full([1], 0.5))
    actual_entries = pipeline.head.teach(*(tensor.numpy() for tensor in teach_inputs))
    _check_close("few-shot entries", actual_entries, run.head.teach(*teach_inputs).numpy())

    graph_inputs = run.build_bank().graph_inputs
    bank_inputs = [torch.from_numpy(graph_inputs[name]) for name in ("bank", "owners", "seen")]
    row_scores = [run.head.score(embedding, *bank_inputs) for embedding in embeddings.split(1)]
    scores = reduce_class_scores(torch.cat(row_scores).numpy(), pipeline.bank.class_indices)
    return _check_close("scores", pipeline.head.score(actual_embeddings, pipeline.bank), scores)


@torch.no_grad()
def check_parity(
    path: Path,
    run: Run,
    encoder: nn.Module | None,
    images: Sequence[SampleRef],
    text_model: TextModel | None,
) -> float:
    """Return the relative error of a bundle's scores, or raise ParityError if any graph disagrees.

    Args:
        path: The bundle.
        run: The run that it was exported from.
        encoder: The PyTorch counterpart of its image encoder, if it has one.
        images: The samples for `encoder`. Without one, the run's parity features are used.
        text_model: The PyTorch counterpart of its text encoder, if it has one.
    """
    pipeline = Predictor(path, "cpu").pipeline
    features = run.parity_features if encoder is None else _check_encoder(pipeline, encoder, images)
    if text_model is not None:
        _check_text_encoder(pipeline, text_model)
    return _check_head(pipeline, run, features)
