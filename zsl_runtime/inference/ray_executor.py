"""Prediction in a Ray Data actor pool, on this machine or on a cluster that the user names."""

import logging
import os
import pickle
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple
from unittest import mock

import numpy as np

from zsl_runtime.backends.options import BackendOptions, DecoderName, Device
from zsl_runtime.backends.providers import MAX_CUDA_BATCH_SIZE, uses_cuda
from zsl_runtime.bundle.archive import Bundle
from zsl_runtime.errors import ZslError, import_optional
from zsl_runtime.inference.monitor_pipeline import add_monitor
from zsl_runtime.inference.pipeline import Pipeline, PredictionOptions
from zsl_runtime.preprocessing import create_preprocessor
from zsl_runtime.preprocessing.base import Batch
from zsl_runtime.results import Predictions
from zsl_runtime.utils.concurrency import count_usable_cores

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.actor import ActorHandle

_IMAGES_PER_TASK = 32
_BATCHES_PER_GPU_TASK = 8  # the stages overlap only within a task
_MAX_GPU_WORKER_THREADS = 8
_MAX_PENDING_TASKS = 1024  # in the driver's memory at once
_MAX_PENDING_BYTES = 256 << 20  # the tasks of a video hold pixels
_MAX_TASK_ATTEMPTS = 6


class _AttemptCounter:
    """Counts the starts of each task, in a dedicated actor.

    Ray Data restarts a lost actor and retries its tasks, but has no option to limit the retries.
    Without a limit, an input that crashes its worker would keep the job running forever.
    """

    def __init__(self) -> None:
        self._attempts: Counter[int] = Counter()

    def count_attempt(self, task_index: int) -> int:
        self._attempts[task_index] += 1
        return self._attempts[task_index]


class _WorkerConfig(NamedTuple):
    bundle_ref: "ObjectRef"
    options: PredictionOptions
    backend_options: BackendOptions
    working_directory: str
    attempt_counter: "ActorHandle"


class _Worker:
    """An actor that predicts one pickled `Batch` in each call."""

    def __init__(self, config: _WorkerConfig) -> None:
        import ray

        if os.path.isdir(config.working_directory):
            os.chdir(config.working_directory)  # input paths may be relative to the driver's
        self._config = config
        bundle = ray.get(config.bundle_ref)
        self._pipeline = add_monitor(Pipeline.load(bundle, config.backend_options))
        self._preprocessor = create_preprocessor(self._pipeline.manifest.input)

    def __call__(self, block: dict[str, np.ndarray]) -> dict[str, list[bytes]]:
        import ray

        (task_index,) = block["index"]
        (pickled_task,) = block["task"]
        attempt = ray.get(self._config.attempt_counter.count_attempt.remote(int(task_index)))
        if attempt > _MAX_TASK_ATTEMPTS:
            raise RuntimeError(f"task {task_index} lost its worker {_MAX_TASK_ATTEMPTS} times")
        return {"results": [pickle.dumps(self._predict_task(pickle.loads(pickled_task)))]}

    def _predict_task(self, task: Batch) -> list[Predictions]:
        config = self._config
        # The batch size depends on this worker's device.
        batches = self._preprocessor.rebatch([task], self._pipeline.batch_size)
        threads = config.backend_options.threads
        return list(self._pipeline.predict_batches(batches, config.options, threads))


class WorkerPlan(NamedTuple):
    """The size of an actor pool, the cores and GPUs of each actor, and the images of each task."""

    worker_count: int
    threads: int
    gpu_count: int
    task_size: int


def plan_workers(
    resources: Mapping[str, float],
    device: Device,
    workers: int | None,
    threads: int | None,
    batch_size: int | None,
) -> WorkerPlan:
    """Divide a cluster's `resources`, or raise ZslError. See `stream_predictions` for the rest."""
    cpu_count = int(resources.get("CPU", 0))
    if uses_cuda(device):
        gpu_count = int(resources.get("GPU", 0))
        threads = threads or max(1, min(cpu_count // max(gpu_count, 1), _MAX_GPU_WORKER_THREADS))
        capacity = min(gpu_count, cpu_count // threads)
        task_size = _BATCHES_PER_GPU_TASK * (batch_size or MAX_CUDA_BATCH_SIZE)
    else:
        threads = threads or 1
        capacity = cpu_count // threads
        task_size = max(_IMAGES_PER_TASK, threads * (batch_size or 1))
    if capacity < (workers or 1):
        raise ZslError(
            f"Ray has resources for {capacity} workers on device {device!r}, not {workers or 1}."
        )
    return WorkerPlan(workers or capacity, threads, int(uses_cuda(device)), task_size)


def _start_ray(address: str | None) -> ModuleType:
    """Connect to the cluster at `address`, or start a local one, and return the `ray` module."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address is None:  # Ray reads this on import; 0 keeps it on loopback on every platform
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    ray = import_optional("ray", "ray", "--engine ray")
    if address is not None:
        variables = {"ORT_DISABLE_TELEMETRY": "1", "RAY_USAGE_STATS_ENABLED": "0"}
        ray.init(
            address,
            runtime_env={"env_vars": variables},
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
    else:
        # With the dashboard and usage statistics both off, Ray still starts an API server that
        # probes three clouds' metadata addresses. No option stops that, and no job here needs it.
        with mock.patch("ray._private.node.Node.start_api_server"):
            ray.init(
                "local",
                include_dashboard=False,
                num_cpus=count_usable_cores(),
                resources={"TPU": 0},  # otherwise Ray probes for a TPU too
                logging_level=logging.ERROR,
                log_to_driver=False,
            )
    context = import_optional("ray.data", "ray", "--engine ray").DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    return ray


def _summarize_error(error: Exception) -> str:
    """Return the worker's exception line. Ray appends generic advice to the remote traceback."""
    text = str(error).strip()
    return (re.findall(r"^[\w.]+Error: .*", text, re.MULTILINE) or text.splitlines())[-1]


def _take_pending_tasks(rows: Iterator[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the next `rows`, as many as the driver may hold at once."""
    chunk = []
    byte_count = 0
    for row in rows:
        chunk.append(row)
        byte_count += len(row["task"])
        if len(chunk) == _MAX_PENDING_TASKS or byte_count >= _MAX_PENDING_BYTES:
            break
    return chunk


def stream_predictions(
    bundle: Bundle,
    batches: Iterable[Batch],
    options: PredictionOptions,
    device: Device,
    address: str | None,
    workers: int | None,
    threads: int | None,
    *,
    batch_size: int | None = None,
    decoder: DecoderName = "pillow",
    cuda_graphs: bool = False,
) -> Iterator[Predictions]:
    """Predict `batches` in order, as `Predictor` does. Ray retries the tasks of a lost actor.

    Args:
        bundle: The model, which is sent to every worker.
        batches: The samples. They may be regrouped.
        options: The options of each prediction.
        device: "cuda" or "tensorrt" reserves a GPU for each worker; "auto" means the CPU.
        address: A cluster's address, or None to start Ray on this machine.
        workers: The number of actors; by default, as many as the cluster's resources allow.
        threads: The CPU threads of each worker; by default, 1, or a GPU's share, up to 8.
        batch_size: As for `Predictor`. Batches of rows keep the size that they have.
        decoder: As for `Predictor`.
        cuda_graphs: As for `Predictor`.

    Raises:
        ZslError: The cluster has too few resources, or the job failed.
    """
    if device == "auto":
        device = "cuda" if decoder == "nvimgcodec" else "cpu"
    ray = _start_ray(address)
    try:
        plan = plan_workers(ray.cluster_resources(), device, workers, threads, batch_size)
        make_actor = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)
        config = _WorkerConfig(
            bundle_ref=ray.put(bundle),
            options=options,
            backend_options=BackendOptions(device, plan.threads, batch_size, decoder, cuda_graphs),
            working_directory=os.getcwd(),
            attempt_counter=make_actor(_AttemptCounter).remote(),
        )
        tasks = create_preprocessor(bundle.manifest.input).rebatch(batches, plan.task_size)
        rows = ({"index": index, "task": pickle.dumps(task)} for index, task in enumerate(tasks))
        while chunk := _take_pending_tasks(rows):
            results = ray.data.from_items(chunk, override_num_blocks=len(chunk)).map_batches(
                _Worker,
                fn_constructor_args=(config,),
                compute=ray.data.ActorPoolStrategy(size=min(plan.worker_count, len(chunk))),
                batch_size=1,
                num_cpus=plan.threads,
                num_gpus=plan.gpu_count,
            )
            for row in results.iter_rows():
                yield from pickle.loads(row["results"])
    except ray.exceptions.RayError as error:
        raise ZslError(f"The Ray job failed: {_summarize_error(error)}") from error
    finally:
        ray.shutdown()
