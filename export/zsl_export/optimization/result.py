"""What a user is told of a candidate encoder."""

import msgspec

from zsl_export.optimization.accuracy_drop import AccuracyDrop
from zsl_runtime.bundle.manifest import CascadeSpec, Precision


class CandidateResult(msgspec.Struct, frozen=True):
    """One candidate. `zsl export --json` prints it.

    Attributes:
        precision: The precision of the encoder's weights.
        image_size: The side of its input; for a cascade, that of the fine stage.
        milliseconds: The time for an image on one core.
        drop: The drop from the float encoder's validation H; None for a run without folds.
        passed: Whether the drop is within `max_drop` or, without folds, `min_cosine` is high.
        cascade: The threshold, if the candidate is a cascade.
        fine_fraction: The fraction of images that are encoded at `image_size`.
        patch_fraction: The fraction of such an image's patches that are encoded.
        min_cosine: For a run without folds, the lowest cosine similarity of an image's features
            to the float encoder's.
    """

    precision: Precision
    image_size: int
    milliseconds: float
    drop: AccuracyDrop | None
    passed: bool
    cascade: CascadeSpec | None = None
    fine_fraction: float = msgspec.field(default=1.0, name="share")
    patch_fraction: float = 1.0
    min_cosine: float | None = None

    @property
    def name(self) -> str:
        """The candidate as messages name it."""
        coarse = suffix = ""
        if self.cascade:
            coarse = f"{self.cascade.coarse_size} px, {self.fine_fraction:.0%} again at "
            suffix = " in full" if self.patch_fraction == 1 else ""
        return f"{self.precision} at {coarse}{self.image_size} px{suffix}"

    @property
    def pixel_cost(self) -> float:
        """The mean pixels encoded for an image. Unlike a timing, it is deterministic."""
        pixel_fraction = 1 / 4 + self.fine_fraction * self.patch_fraction if self.cascade else 1
        return self.image_size**2 * pixel_fraction
