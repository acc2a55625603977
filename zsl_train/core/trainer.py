"""The training loop that the neural methods share."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import ClassVar, Generic, TypeVar

import msgspec
import torch
from torch import Tensor, distributed, nn
from torch.optim import Adam, Optimizer

from zsl_runtime.errors import ZslError
from zsl_runtime.utils.progress import track_progress
from zsl_train.core.checkpoints import Checkpoint, TrainingState, register_checkpoint_path
from zsl_train.core.config import Config, Count, Grid, NonNegative, Positive
from zsl_train.core.method import Method
from zsl_train.data.statistics import FitData
from zsl_train.devices import autocast_bfloat16, fork_seeded_rng, get_rank_and_world_size

_STEPS_BEFORE_CAPTURE = 3


class TrainerConfig(Config, frozen=True, kw_only=True):
    """The settings of the training loop.

    Attributes:
        steps: The maximum step count. The final fit uses the count that was best on validation.
        batch: The batch size.
        rate: The learning rate.
        halve_every: The number of steps after which all learning rates halve.
        validate_every: The number of steps between validations.
        patience: The number of validations without an improvement that stops training early.
        mixed_precision: Whether products are bfloat16, where the hardware has it.
        cuda_graphs: Whether a step is replayed as a CUDA graph, on a GPU.
        checkpoint_seconds: The minimum interval between checkpoints.
    """

    SEARCH: ClassVar[list[Grid]] = []
    steps: Count = 1000
    batch: Count = 128
    rate: Positive = 1e-3
    halve_every: Count | None = None
    validate_every: Count = 100
    patience: Count = 8
    mixed_precision: bool = True
    cuda_graphs: bool = True
    checkpoint_seconds: NonNegative = 20.0


MethodT = TypeVar("MethodT", bound=Method)
ConfigT = TypeVar("ConfigT", bound=TrainerConfig)


class Learner(nn.Module, ABC, Generic[MethodT, ConfigT]):
    """A method in training. Its parameters, buffers and optimisers are all its mutable state.

    Attributes:
        capturable: Whether a CUDA graph can capture `train_step`, which must then have fixed
            shapes and never synchronise with the GPU.
    """

    capturable: ClassVar[bool] = True

    def __init__(self, data: FitData, config: ConfigT) -> None:
        super().__init__()
        self.data = data
        self.config = config
        self.optimizers: list[Optimizer] = []
        self._initial_learning_rates: list[float] = []

    @abstractmethod
    def train_step(self) -> Tensor:
        """Update the weights once, and return the loss."""

    @abstractmethod
    def create_method(self, config: ConfigT) -> MethodT:
        """Return the fitted method with `config` and a copy of the current weights."""

    def pretrain(self) -> None:
        """Run any training that precedes the first step. A resumed run skips it."""

    def add_optimizer(
        self,
        parameters: Iterable[Tensor],
        learning_rate: float,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
    ) -> Optimizer:
        """Return a new Adam optimiser, which the schedule and checkpoints then include."""
        device = self.data.device
        is_cuda = device.type == "cuda"
        optimizer = Adam(
            parameters,
            # As a tensor, the rate can still change once a CUDA graph has captured the step.
            lr=torch.tensor(learning_rate, device=device) if is_cuda else learning_rate,
            betas=betas,
            weight_decay=weight_decay,
            fused=True,
            capturable=is_cuda,
        )
        self.optimizers.append(optimizer)
        self._initial_learning_rates.append(learning_rate)
        return optimizer

    def scale_learning_rates(self, factor: float) -> None:
        """Set each optimiser's learning rate to `factor` times its initial one."""
        for optimizer, rate in zip(self.optimizers, self._initial_learning_rates, strict=True):
            group = optimizer.param_groups[0]
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate * factor)
            else:
                group["lr"] = rate * factor

    def autocast(self) -> torch.autocast:
        """Return the context for forward passes, which follows `mixed_precision`."""
        return autocast_bfloat16(self.data.device, enabled=self.config.mixed_precision)

    def sample_batch_indices(self) -> Tensor:
        """Return a batch of training sample indices, drawn uniformly with replacement."""
        return torch.randint(len(self.data.labels), (self.config.batch,), device=self.data.device)


def step_optimizers(loss: Tensor, *optimizers: Optimizer) -> Tensor:
    """Take one step of `optimizers` and return `loss`, detached.

    No gradient is computed for the parameters of other optimisers.
    """
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    loss.backward(inputs=[parameter for group in groups for parameter in group["params"]])
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return loss.detach()


def create_step_function(learner: Learner[MethodT, ConfigT]) -> Callable[[], Tensor]:
    """Return `learner.train_step`, which on a GPU replays a CUDA graph after a few calls."""
    is_cuda = learner.data.device.type == "cuda"
    if not (is_cuda and learner.capturable and learner.config.cuda_graphs):
        return learner.train_step
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    losses: list[Tensor] = []

    def run_step() -> Tensor:
        if len(losses) < _STEPS_BEFORE_CAPTURE:  # optimisers allocate their state, on a side stream
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                losses.append(learner.train_step())
            torch.cuda.current_stream().wait_stream(stream)
            return losses[-1]
        if len(losses) == _STEPS_BEFORE_CAPTURE:
            with torch.cuda.graph(graph, stream=stream):
                losses.append(learner.train_step())
        graph.replay()
        return losses[-1]

    return run_step


def run_training(
    learner_type: Callable[[FitData, ConfigT], Learner[MethodT, ConfigT]],
    data: FitData,
    config: ConfigT,
) -> MethodT:
    """Train a method, with early stopping if `data` has a `validation_fn`.

    An interrupted run resumes from its checkpoint to the same result.

    Returns:
        The method at its best validated step, or else its last. That step is its `config.steps`.

    Raises:
        ZslError: If the loss is not finite.
    """
    checkpoint_path = register_checkpoint_path(data, config)
    with fork_seeded_rng(data.seed, data.device), torch.enable_grad():
        learner = learner_type(data, config)
        checkpoint = Checkpoint(checkpoint_path, learner, learner.optimizers, data.device)
        state = checkpoint.restore()
        if not state.step:
            learner.pretrain()
        if not state.finished:
            _run_remaining_steps(learner, state, checkpoint)
    if state.best_weights:
        learner.load_state_dict(state.best_weights)
    final_config = msgspec.structs.replace(config, steps=state.best_step or state.step)
    with torch.no_grad():
        return learner.create_method(final_config)


def _run_remaining_steps(
    learner: Learner[MethodT, ConfigT], state: TrainingState, checkpoint: Checkpoint
) -> None:
    config = learner.config
    rank, _ = get_rank_and_world_size()
    run_step = create_step_function(learner)
    last_save_time = time.monotonic()
    title = "Validating" if learner.data.validation_fn else "Training"
    for step in track_progress(range(state.step + 1, config.steps + 1), title):
        if config.halve_every:
            learner.scale_learning_rates(0.5 ** ((step - 1) // config.halve_every))
        loss = run_step()
        state.step = step
        if step % config.validate_every and step < config.steps:
            continue
        if not math.isfinite(_average_over_processes(float(loss), learner.data.device)):
            raise ZslError(
                f"Training diverged: the loss is {float(loss)} at step {step}. "
                f"Try a lower rate, such as --set rate={config.rate / 10:g}."
            )
        should_stop_early = _validate_step(learner, state)
        state.finished = should_stop_early or step == config.steps
        is_save_due = time.monotonic() - last_save_time >= config.checkpoint_seconds
        if rank == 0 and (state.finished or is_save_due):
            checkpoint.save(state)
            last_save_time = time.monotonic()
        if state.finished:
            break


def _validate_step(learner: Learner[MethodT, ConfigT], state: TrainingState) -> bool:
    """Record the current weights in `state` if they are the best, and return whether to stop."""
    data = learner.data
    config = learner.config
    if data.validation_fn is None:
        return False
    with torch.no_grad():
        local_metric = data.validation_fn(learner.create_method(config))
    metric = _average_over_processes(local_metric, data.device)
    if metric > state.best_metric:
        state.best_step = state.step
        state.best_metric = metric
        state.best_weights = {name: value.clone() for name, value in learner.state_dict().items()}
    return state.step - state.best_step >= config.patience * config.validate_every


def _average_over_processes(value: float, device: torch.device) -> float:
    """Return the mean of `value` over all processes, so that they stop at the same step."""
    _, world_size = get_rank_and_world_size()
    if world_size == 1:
        return value
    total = torch.tensor(value, device=device)
    distributed.all_reduce(total)
    return float(total) / world_size
