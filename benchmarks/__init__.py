"""The measurements behind `docs/benchmarks.md`."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
