"""The encoder that spends more computation on uncertain images."""

from functools import partial

import numpy as np

from zsl_runtime.backends.encoders import Encoding
from zsl_runtime.backends.sessions import OnnxSession, SessionCache
from zsl_runtime.bundle.manifest import CascadeSpec
from zsl_runtime.decision import compute_top_margin

CASCADE_BATCH_SIZE = 4  # one coarse image is too little work to amortise loading the weights


class CascadeEncoder:
    """Runs a coarse stage on every image, and a fine stage on those with a small top margin."""

    batch_size = CASCADE_BATCH_SIZE

    def __init__(self, sessions: SessionCache, spec: CascadeSpec) -> None:
        self._sessions = sessions
        self._spec = spec

    def encode(self, values: np.ndarray, *, low_latency: bool = False) -> Encoding:
        """Return the coarse features of uint8 pixels, with the fine stage as `refine`."""
        session = self._sessions.get_session("encoder", multithreaded=low_latency)
        features, context = run_cascade_stage(session, values)
        return Encoding(features, partial(self._refine, session, values, features, context))

    def _refine(
        self,
        session: OnnxSession,
        pixels: np.ndarray,
        features: np.ndarray,
        context: np.ndarray,
        stacked_scores: np.ndarray | None,
    ) -> np.ndarray | None:
        if stacked_scores is None:
            return run_cascade_stage(session, pixels, context)[0]
        margins = compute_top_margin(stacked_scores, self._spec.top_score_weight)
        is_uncertain = margins < self._spec.min_margin
        if not is_uncertain.any():
            return None
        refined = features.copy()
        refined[is_uncertain] = run_cascade_stage(
            session, pixels[is_uncertain], context[is_uncertain]
        )[0]
        return refined


def run_cascade_stage(
    session: OnnxSession, pixels: np.ndarray, context: np.ndarray | None = None
) -> list[np.ndarray]:
    """Return the features and context of the coarse stage or, given `context`, the fine stage."""
    if context is None:
        context = np.zeros((len(pixels), 0), np.uint8)
    return session(pixels=pixels, earlier=context)
