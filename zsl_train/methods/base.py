"""What the author of a method needs: the contract, the base settings and their types."""

from zsl_train.core.config import Config, Count, Fraction, Grid, NonNegative, Positive, Scaling
from zsl_train.core.method import Method, get_scaling_key, scaled

__all__ = [
    "Config",
    "Count",
    "Fraction",
    "Grid",
    "Method",
    "NonNegative",
    "Positive",
    "Scaling",
    "get_scaling_key",
    "scaled",
]
