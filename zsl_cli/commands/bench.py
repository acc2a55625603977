"""`zsl bench`: throughput, latency, cold start and peak memory of a bundle."""

import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Option

from zsl_cli.options import (
    BatchSizeOption,
    DecoderOption,
    DeviceOption,
    InputsArgument,
    JsonOption,
    ModelArgument,
    ThreadsOption,
)
from zsl_cli.output import print_fields, print_json, print_result, print_table
from zsl_runtime import InputError, Predictor
from zsl_runtime.backends.options import Device
from zsl_runtime.bundle.archive import Bundle
from zsl_runtime.evaluation.timing import (
    BenchmarkLoop,
    create_baseline_loop,
    measure_cold_start,
    measure_latency,
    time_interleaved,
)

# Programs for `measure_cold_start`, which imports runpy and sys for them.
CLI_CODE = "runpy.run_module('zsl_cli', run_name='__main__')"
_API_CODE = (
    "import numpy, zsl_runtime; model, sample, device = sys.argv[1:]\n"
    "sample = numpy.load(sample)['features'][0] if sample.endswith('.npz') else sample\n"
    "zsl_runtime.Predictor(model, device).open_stream().predict(sample)"
)

_DEFAULT_IMAGE_COUNT = 200
_DEFAULT_ROW_COUNT = 100_000
_COLD_START_REPEATS = 3
_STOCK_BATCH_SIZES = (1, 8)
_BUNDLE_LOOP_NAME = "this bundle"


def benchmark_model(
    model_path: ModelArgument,
    input_paths: InputsArgument,
    baseline_path: Annotated[
        Path | None,
        Option(
            "--against", help="The same run's unoptimised bundle, to time in stock onnxruntime."
        ),
    ] = None,
    with_torch: Annotated[
        bool, Option("--with-torch", help="With --against, also time PyTorch and SigLIP (800 MB).")
    ] = False,
    sample_count: Annotated[
        int | None,
        Option(
            "--count",
            min=1,
            help=f"By default {_DEFAULT_IMAGE_COUNT} images or {_DEFAULT_ROW_COUNT:,} rows.",
        ),
    ] = None,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    batch_size: BatchSizeOption = None,
    decoder: DecoderOption = "pillow",
    as_json: JsonOption = False,
) -> None:
    """Time a bundle on this machine: throughput, latency, cold start and memory.

    Example: zsl bench model.zsl photos --against plain.zsl
    """
    if with_torch and not baseline_path:
        raise InputError("--with-torch needs --against.")
    predictor = Predictor(
        model_path, device, threads=threads, batch_size=batch_size, decoder=decoder
    )
    samples = _collect_readable_samples(predictor, input_paths, sample_count)
    metrics: dict[str, object] = {
        "device": predictor.device,
        "threads": predictor.threads,
        "batch_size": predictor.pipeline.batch_size,
        "samples": len(samples),
    }
    metrics |= _measure_cold_starts(model_path, samples, device)
    metrics |= measure_latency(predictor, samples)
    loops: dict[str, BenchmarkLoop] = {_BUNDLE_LOOP_NAME: predictor.predict_batch}
    if baseline_path:
        baseline = Bundle.load(baseline_path)
        loops |= _create_baseline_loops(baseline, predictor.classes, with_torch=with_torch)
    ms_per_sample = time_interleaved(loops, samples)
    if as_json:
        print_json(metrics | {"ms_per_sample": ms_per_sample})
        return
    print_fields(metrics)
    print_result("")
    print_table(
        ([name, ms, ms / ms_per_sample[_BUNDLE_LOOP_NAME]] for name, ms in ms_per_sample.items()),
        header=["streaming", "ms per sample", "relative time"],
    )


def _collect_readable_samples(
    predictor: Predictor, input_paths: list[Path], max_count: int | None
) -> list[Path] | np.ndarray:
    """Return the first readable samples, as a list of image paths or a matrix of rows."""
    has_images = predictor.pipeline.manifest.input.has_encoder
    max_count = max_count or (_DEFAULT_IMAGE_COUNT if has_images else _DEFAULT_ROW_COUNT)
    samples = []
    for batch in predictor.batch_files(input_paths):
        errors = predictor.pipeline.score(batch).embedded.errors
        values = predictor.pipeline.list_samples(batch)
        samples += [sample for index, sample in enumerate(values) if index not in errors]
        if len(samples) >= max_count:
            break
    if not samples:
        raise InputError("None of the inputs can be read.")
    if has_images:
        if any(sample.box or isinstance(sample.source, np.ndarray) for sample in samples):
            raise InputError("zsl bench times whole images, and these inputs have boxes or clips.")
        return [sample.source for sample in samples[:max_count]]
    return np.array(samples[:max_count])


def _measure_cold_starts(
    model_path: Path, samples: list[Path] | np.ndarray, device: Device
) -> dict[str, float]:
    """Measure a new process that predicts the first sample, through the CLI and the Python API."""
    metrics = {}
    with tempfile.TemporaryDirectory() as directory:
        if isinstance(samples, np.ndarray):
            sample_path = Path(directory, "row.npz")
            np.savez(sample_path, features=samples[:1])
        else:
            sample_path = samples[0]
        programs: list[tuple[str, str, list[object]]] = [
            ("cli", CLI_CODE, ["predict", model_path, sample_path, "--device", device]),
            ("api", _API_CODE, [model_path, sample_path, device]),
        ]
        for name, code, arguments in programs:
            results = [measure_cold_start(code, *arguments) for _ in range(_COLD_START_REPEATS)]
            seconds, peak_mb = sorted(results)[_COLD_START_REPEATS // 2]  # the median, by time
            metrics[f"{name}_cold_start_s"] = seconds
            metrics[f"{name}_peak_mb"] = peak_mb
    return metrics


def _create_baseline_loops(
    baseline: Bundle, class_names: list[str], *, with_torch: bool
) -> dict[str, BenchmarkLoop]:
    input_spec = baseline.manifest.input
    if not input_spec.has_encoder or input_spec.precision != "fp32":
        raise InputError("--against takes an image bundle that was exported without --optimize.")
    loops = {
        f"stock onnxruntime, batch {batch_size}": create_baseline_loop(baseline, batch_size)
        for batch_size in _STOCK_BATCH_SIZES
    }
    loops["plain bundle"] = Predictor(baseline, "cpu").predict_batch
    if with_torch:
        from zsl_train.analysis.baselines import create_siglip_loop, create_torch_loop

        encoder_name = baseline.manifest.provenance["encoder"]
        loops["PyTorch"] = create_torch_loop(encoder_name, input_spec.image_size)
        loops["SigLIP"] = create_siglip_loop(class_names)
    return loops
