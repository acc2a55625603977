"""The summary of a bundle that `zsl info` prints."""

from collections.abc import Sequence
from typing import Any

import msgspec

from zsl_runtime.bundle.archive import Bundle
from zsl_runtime.bundle.manifest import DescriptionSource, InputSpec, get_novelty_threshold


def describe_sources(sources: Sequence[DescriptionSource]) -> list[str]:
    """Return each source's kind, with the name of its text encoder or else its dimension."""
    return [
        f"{source.kind} ({source.text_encoder.name if source.text_encoder else source.dim})"
        for source in sources
    ]


def _summarize_input(spec: InputSpec) -> dict[str, Any]:
    keys = ["kind", "width", "columns"]
    if spec.has_encoder:
        keys += ["image_size", "precision", "cascade", "intensity_range"]
    stored_values = msgspec.to_builtins(spec)
    summary = {key: stored_values[key] for key in keys if stored_values.get(key)}
    return summary | spec.monitor.summarize() if spec.monitor else summary


def summarize_bundle(bundle: Bundle) -> dict[str, Any]:
    """Return the main properties of `bundle` as JSON-compatible values."""
    manifest = bundle.manifest
    calibration = manifest.calibration
    threshold = get_novelty_threshold(calibration, "gzsl", bundle.bank.seen)
    # The mean of one example is that example's embedding.
    has_single_example = any(entry.info.example_count == 1 for entry in bundle.bank.classes)
    return {
        "format": manifest.format,
        "method": manifest.method,
        "input": _summarize_input(manifest.input),
        "descriptions": describe_sources(manifest.sources),
        "holds_text_encoder": bundle.has_text_encoder,
        "seen_classes": int(bundle.bank.seen.sum()),
        "unseen_classes": int((~bundle.bank.seen).sum()),
        "gate": calibration.gate,
        "gamma": calibration.gamma,
        "reject_rate": calibration.reject_rate,
        "novelty_threshold": threshold if calibration.reject_rate else None,
        "min_confidence": calibration.min_confidence or None,
        "holds_samples": manifest.holds_samples or has_single_example,
        "transductive": manifest.transductive,
        "validation": manifest.validation,
        "provenance": manifest.provenance,
    }
