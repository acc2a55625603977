"""Conversion of samples and descriptions to the arrays that graphs take."""

from zsl_runtime.bundle.manifest import InputSpec
from zsl_runtime.bundle.schema import estimate_schema
from zsl_runtime.preprocessing.base import Preprocessor
from zsl_runtime.preprocessing.images import ImagePreprocessor
from zsl_runtime.preprocessing.monitor_rows import MonitorPreprocessor
from zsl_runtime.preprocessing.rows import RowPreprocessor


def create_preprocessor(spec: InputSpec, embed_graph: bytes = b"") -> Preprocessor:
    """Return the preprocessor of the modality that `spec` describes.

    For a table without a schema, `embed_graph` gives the ranges of the columns.
    """
    if spec.has_encoder:
        return ImagePreprocessor(spec.image_size, spec.intensity_range or None)
    schema = spec.schema or (estimate_schema(spec.columns, embed_graph) if spec.columns else ())
    if spec.monitor:
        return MonitorPreprocessor(
            spec.feature_dim, tuple(spec.columns), tuple(schema), monitor=spec.monitor
        )
    return RowPreprocessor(spec.feature_dim, tuple(spec.columns), tuple(schema))
