"""Self-contained HTML reports."""

from zsl_train.report.pages import write_comparison, write_evaluation

__all__ = ["write_comparison", "write_evaluation"]
