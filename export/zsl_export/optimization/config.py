"""The settings of the encoder search."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class SearchConfig:
    """Which candidates `--optimize cpu` tries.

    Attributes:
        use_cascade: Whether a plain vision transformer may become a cascade.
        fine_fractions: The fractions of images that may get the fine stage, in descending order.
        shrink_cascade_fraction: Up to this fine fraction, a smaller cascade is tried too. Above
            it, a smaller coarse stage only adds work.
        sufficient_cost: Above this fraction of the whole encoder's work, a cascade that passes
            does not end the search.
        min_distillation_size: With fewer images in the distillation set, nothing is distilled.
    """

    use_cascade: bool = True
    fine_fractions: tuple[float, ...] = tuple(np.linspace(0.8, 0.04, 39).tolist())
    shrink_cascade_fraction: float = 0.1
    sufficient_cost: float = 0.55
    min_distillation_size: int = 200
