"""Throughput, latency and start-up time of a bundle, and the baseline loops to compare with."""

import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from zsl_runtime.backends.sessions import CPU_PROVIDER, import_onnxruntime
from zsl_runtime.bundle.archive import Bundle
from zsl_runtime.predictor import Predictor
from zsl_runtime.utils.concurrency import iter_chunks

BenchmarkLoop = Callable[[Any], object]  # processes a list of images or a matrix of rows
_WARMUP_SAMPLE_COUNT = 8
_MAX_LATENCY_SAMPLES = 1000
_COOLDOWN_SECONDS = 0.2  # for the previous loop's threads to stop spinning
# The child reads its own peak RSS: on Linux, the value that a parent gets includes the parent's.
_PEAK_MEMORY_WRAPPER = """
import atexit, pathlib, re, runpy, sys
status = pathlib.Path("/proc/self/status")
def read_peak_kib():
    return re.search(r"VmHWM:\\s*(\\d+)", status.read_text())[1] if status.exists() else "nan"
atexit.register(lambda: print("\\n" + read_peak_kib(), file=sys.stderr))
exec(sys.argv.pop(1))
"""


def load_baseline_pixels(paths: Sequence[Path], image_size: int) -> np.ndarray:
    """Decode each image at full size and resize it, sequentially, as most scripts do."""
    images = (Image.open(path).convert("RGB") for path in paths)
    size = (image_size, image_size)
    return np.array([image.resize(size, Image.Resampling.BICUBIC) for image in images])


def create_baseline_loop(bundle: Bundle, batch_size: int) -> BenchmarkLoop:
    """Return a loop that runs only the encoder of `bundle`, with onnxruntime's default options."""
    session = import_onnxruntime().InferenceSession(
        bundle.files["encoder.onnx"], providers=[CPU_PROVIDER]
    )
    image_size = bundle.manifest.input.image_size

    def encode_images(paths: Sequence[Path]) -> None:
        for chunk in iter_chunks(paths, batch_size):
            session.run(None, {"pixels": load_baseline_pixels(chunk, image_size)})

    return encode_images


def time_interleaved(
    loops: Mapping[str, BenchmarkLoop],
    samples: Sequence[object] | np.ndarray,
    round_count: int = 3,
) -> dict[str, float]:
    """Return each loop's median milliseconds per sample.

    The loops alternate, so that background load affects all of them equally.
    """
    durations: dict[str, list[float]] = {name: [] for name in loops}
    for loop in loops.values():
        loop(samples[:_WARMUP_SAMPLE_COUNT])
    for _ in range(round_count):
        for name, loop in loops.items():
            time.sleep(_COOLDOWN_SECONDS)
            start_time = time.perf_counter()
            loop(samples)
            durations[name].append(1000 * (time.perf_counter() - start_time) / len(samples))
    return {name: float(np.median(values)) for name, values in durations.items()}


def measure_latency(
    predictor: Predictor, samples: Sequence[object] | np.ndarray
) -> dict[str, float]:
    """Return the median and the 99th percentile of the milliseconds that one sample takes."""
    predict = predictor.open_stream().predict  # a model with a window has no other
    predict(samples[0])
    latencies = []
    for sample in samples[:_MAX_LATENCY_SAMPLES]:
        start_time = time.perf_counter()
        predict(sample)
        latencies.append(1000 * (time.perf_counter() - start_time))
    return {
        "latency_median_ms": float(np.median(latencies)),
        "latency_p99_ms": float(np.percentile(latencies, 99)),
    }


def measure_cold_start(
    code: str, *arguments: object, python: str = sys.executable
) -> tuple[float, float]:
    """Run `code` in a new interpreter, with `arguments` in `sys.argv`.

    Returns:
        The elapsed seconds, and the peak resident megabytes (NaN except on Linux).

    Raises:
        OSError: The interpreter exited with a non-zero status.
    """
    start_time = time.perf_counter()
    command = [python, "-c", _PEAK_MEMORY_WRAPPER, code, *map(str, arguments)]
    process = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    if process.returncode:
        raise OSError(f"The timed command failed: {process.stderr[-500:]}")
    peak_kib = float(process.stderr.split()[-1])
    return time.perf_counter() - start_time, peak_kib * 1024 / 1e6
