"""Writes bundles: traces a run's graphs, optimises the encoder and checks parity with PyTorch."""

import zsl_train  # noqa: F401  (imported first, as it names the extra to install if torch is absent)
from zsl_export.api import Export, export
from zsl_export.comparison import Comparison, compare

__all__ = ["Comparison", "Export", "compare", "export"]
