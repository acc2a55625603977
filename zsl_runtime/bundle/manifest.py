"""The schema of a bundle's manifest. `docs/bundle-format.md` explains each field."""

from collections.abc import Sized
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import UNSET, Meta, UnsetType, field

from zsl_runtime.bundle.monitor_spec import MonitorSpec
from zsl_runtime.bundle.schema import ColumnSchema
from zsl_runtime.bundle.stored import StoredStruct

FORMAT_VERSION = 2  # the latest that this release reads; see `Manifest.required_format`
MAX_REJECT_RATE = 0.5
# The rates at which a calibration stores its novelty thresholds.
REJECT_RATES = (0.0, 0.001, 0.0025, 0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5)
Mode = Literal["gzsl", "zsl", "seen"]
Gate = Literal["raw", "softmax", "gaussian", "loop", "bayes"]
Precision = Literal["fp32", "fp16", "int8"]
MODES: tuple[Mode, ...] = ("gzsl", "zsl", "seen")
Count = Annotated[int, Meta(ge=1, le=1 << 24)]
ImageSize = Annotated[int, Meta(ge=1, le=4096)]
LinearWeights = Annotated[list[float], Meta(min_length=6, max_length=6)]  # 5 slopes, 1 intercept
CurvePoints = Annotated[list[float], Meta(min_length=1)]


class CascadeSpec(StoredStruct, frozen=True):
    """A two-stage encoder, whose fine stage runs if the top margin is below `min_margin`."""

    coarse_size: ImageSize
    min_margin: float = field(name="least_lead")  # see `decision.compute_top_margin`
    top_score_weight: float = field(name="best_weight")


class InputSpec(StoredStruct, frozen=True):
    """The modality of the samples and, for images, the properties of the encoder."""

    kind: Literal["image", "table", "features"]
    feature_dim: Count = field(name="width")
    columns: list[str] = []
    image_size: ImageSize = 224
    precision: Precision = "fp32"
    cascade: CascadeSpec | None = None
    # Format 2. An unset key is not written.
    schema: list[ColumnSchema] | UnsetType = UNSET  # of `columns`
    intensity_range: tuple[float, float] | UnsetType = UNSET  # of images with more than 8 bits
    monitor: MonitorSpec | UnsetType = UNSET  # turns a row of `feature_dim` readings into features

    def __post_init__(self) -> None:
        if self.monitor and (self.has_encoder or self.monitor.sensor_count != self.feature_dim):
            raise ValueError("the monitor does not match the input's sensors")
        if self.cascade and (self.kind, self.precision) != ("image", "int8"):
            raise ValueError("only an int8 image encoder has a cascade")

    @property
    def has_encoder(self) -> bool:
        """Whether samples go through `encoder.onnx`, rather than being features already."""
        return self.kind == "image"

    @property
    def supports_gpu(self) -> bool:
        """Whether there is an encoder that a GPU can run."""
        return self.has_encoder and self.precision != "int8"


class TextEncoderSpec(StoredStruct, frozen=True):
    """The pretrained text encoder of a description source."""

    name: str
    window: Count  # tokens that the encoder reads at once
    pad_id: int
    name_prompt: str  # `{}` stands for the class name
    # Format 2.
    lowercase: bool | UnsetType = UNSET
    max_prompted_words: Count | UnsetType = UNSET  # a phrase up to this long is treated as a name


class DescriptionSource(StoredStruct, frozen=True):
    """One kind of description. A class's description concatenates all sources' values."""

    kind: Literal["attributes", "vectors", "tfidf", "text", "names"]
    dim: Count = field(name="width")
    names: list[str] = []  # attributes, or a word for each stem
    low: list[float] = []
    high: list[float] = []
    categories: dict[str, list[str]] = {}
    ignored: list[str] = []  # columns of the training table that are not attributes
    stems: list[str] = []
    idf: list[float] = []
    text_encoder: TextEncoderSpec | None = None
    schema: list[ColumnSchema] | UnsetType = UNSET  # of the numeric attributes; format 2

    def __post_init__(self) -> None:
        lists_by_kind: dict[str, tuple[Sized, ...]] = {
            "attributes": (self.names, self.low, self.high),
            "tfidf": (self.names, self.stems, self.idf),
        }
        if any(len(values) != self.dim for values in lists_by_kind.get(self.kind, ())):
            raise ValueError("the lists of a description source differ in length")
        if self.kind in ("text", "names") and not self.text_encoder:
            raise ValueError("a text source lacks its encoder")


class ShortListCalibration(StoredStruct, frozen=True):
    """The novelty thresholds that hold however few classes are listed.

    A sample that resembles its own class little is accepted if another class fits it. With fewer
    classes, more such samples would be rejected, so the thresholds move towards these.
    """

    class_counts: tuple[float, float]  # the seen and unseen candidates of the ordinary thresholds
    thresholds: CurvePoints


class ModeCalibration(StoredStruct, frozen=True):
    """Linear models over `DecisionFeatures`, and the novelty threshold of each rejection rate."""

    confidence: LinearWeights
    novelty: LinearWeights
    reject_rates: CurvePoints
    thresholds: CurvePoints
    short_list: ShortListCalibration | UnsetType = UNSET  # format 2

    def __post_init__(self) -> None:
        curves = [self.thresholds, (self.short_list or self).thresholds]
        if any(len(curve) != len(self.reject_rates) for curve in curves):
            raise ValueError("each rejection rate needs a threshold")

    def compute_thresholds(self, seen: np.ndarray | None) -> np.ndarray:
        """Return the threshold of each rejection rate, for candidates that `seen` describes."""
        thresholds = np.array(self.thresholds)
        if seen is None or not self.short_list:
            return thresholds
        counts = zip((seen.sum(), (~seen).sum()), self.short_list.class_counts, strict=True)
        missing_fraction = max([0, *(1 - count / full for count, full in counts if full)])
        return thresholds + missing_fraction * (self.short_list.thresholds - thresholds)


class FewShotCalibration(StoredStruct, frozen=True):
    """The weight and the score bias of an unseen class that has `example_count` examples."""

    example_count: Count = field(name="examples")
    weight: float  # of the examples against the description
    score_bias: float = field(name="bonus")
    undescribed_score_bias: float = field(name="bonus_alone")  # for a class with no description


class Calibration(StoredStruct, frozen=True):
    """The parameters of the decision rule, all selected on validation folds."""

    gate: Gate
    gamma: float
    temperature: Annotated[float, Meta(gt=0)]
    background_score: float = field(name="background")  # the score of "none of these"
    ood_transform: tuple[float, float] = field(name="strangeness")  # to novelty: slope, intercept
    modes: dict[Mode, ModeCalibration]
    reject_rate: Annotated[float, Meta(ge=0, le=MAX_REJECT_RATE)]
    few_shot: Annotated[list[FewShotCalibration], Meta(min_length=1)] = field(name="trust")
    seen_to_unseen_rate: Annotated[float, Meta(ge=0, le=1)] = field(name="leak")
    # Format 2.
    novelty_gamma: float | UnsetType = UNSET  # replaces `gamma` in the novelty model's scores
    min_confidence: Annotated[float, Meta(ge=0, le=1)] | UnsetType = UNSET  # below it: unknown

    def __post_init__(self) -> None:
        if len(self.modes) != len(MODES):
            raise ValueError("each mode needs a calibration")


class ClassInfo(StoredStruct, frozen=True):
    """The metadata of one class. Its arrays are in `ClassEntry`."""

    name: Annotated[str, Meta(min_length=1)]
    seen: bool
    described: bool = True
    example_count: Annotated[int, Meta(ge=0)] = field(default=0, name="examples")
    score_bias: float = field(default=0.0, name="bonus")
    example_fingerprints: list[int] | UnsetType = UNSET  # so that a repeat is ignored; format 2


class Manifest(StoredStruct, frozen=True):
    """The content of `manifest.json`."""

    format: int
    method: str
    input: InputSpec
    sources: Annotated[list[DescriptionSource], Meta(min_length=1)]
    classes: Annotated[list[ClassInfo], Meta(min_length=1)]
    calibration: Calibration
    # The floats that `score` holds for each sample and bank row.
    pair_dim: Count = field(default=1, name="pair_width")
    rows_are_embeddings: bool = True  # whether bank rows and embeddings share one space
    holds_samples: bool = False
    transductive: bool = False
    validation: dict[str, float] = {}
    provenance: dict[str, Any] = {}
    checksums: dict[str, str] = {}

    @property
    def required_format(self) -> int:
        """The oldest format that has every key in use. Files are written with this version."""
        format_2_values = [
            self.input.schema,
            self.input.intensity_range,
            self.input.monitor,
            self.calibration.novelty_gamma,
            self.calibration.min_confidence,
            *(mode.short_list for mode in self.calibration.modes.values()),
            *(source.schema for source in self.sources),
            *(source.text_encoder.lowercase for source in self.sources if source.text_encoder),
            *(info.example_fingerprints for info in self.classes),
        ]
        return 2 if any(value is not UNSET for value in format_2_values) else 1


def get_novelty_threshold(
    calibration: Calibration, mode: Mode, seen: np.ndarray | None = None
) -> float:
    """Return the novelty that `reject_rate` of the samples of listed classes exceed.

    `seen` describes the candidate classes; by default, there are as many as in calibration.
    """
    if calibration.reject_rate == 0:
        return float("inf")
    curve = calibration.modes[mode]
    thresholds = curve.compute_thresholds(seen)
    return float(np.interp(calibration.reject_rate, curve.reject_rates, thresholds))
