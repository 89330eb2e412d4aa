"""Runs a batch's tasks on Ray Data. Workers send PNG files back, and only the driver writes."""

from __future__ import annotations

import itertools
import logging
import os
import pickle
import threading
import warnings
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any
from unittest.mock import patch

import ray

from bytefusion import __version__
from bytefusion.engines.registry import wants_gpu
from bytefusion.errors import BytefusionError
from bytefusion.models.checkpoint import ALIASES
from bytefusion.models.opening import open_checkpoint
from bytefusion.pipelines.stages import Stages
from bytefusion.settings import BuildSettings, Place
from bytefusion.values import expanded
from bytefusion.workflows.batch.depot import Depot, SharedStore
from bytefusion.workflows.batch.identity import compute_build_hash, get_explicit_settings
from bytefusion.workflows.batch.plan import Task
from bytefusion.workflows.batch.worker import Outcome, Worker

log = logging.getLogger(__name__)

_BLOCKS = 2048  # at most; Ray's bookkeeping grows with their number
_RETRIES = 3  # of a block whose worker dies, so that one that kills workers cannot go on for ever
_NAMES = ("backend", "device", "target", "precision", "float_precision", "vae_precision")


@dataclass(frozen=True)
class _Job:
    model: Place
    settings: BuildSettings
    build_hash: str
    version: str


def on_ray(
    tasks: Iterator[Task],
    model: Place,
    settings: BuildSettings,
    expected: str,
    address: str,
    workers: int | None,
) -> Generator[Outcome]:
    """`expected` is the driver's build hash. A task may come back twice, or never."""
    if settings.device and settings.device.lower() not in ("cpu", "cuda"):
        raise BytefusionError("With --ray, --device is cpu or cuda. Ray gives each worker its GPU.")
    job = _Job(_anchored(model), _anchored_settings(settings), expected, __version__)
    items = [{"task": pickle.dumps(task)} for task in tasks]
    with _connected(address):
        count, cores, gpus = _layout(settings, workers)
        log.info("Workers: %d. Each has %s", count, "a GPU" if gpus else f"{cores} of the cores")
        here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
            ray.get_runtime_context().get_node_id(), soft=True
        )
        depot = ray.remote(num_cpus=0, max_restarts=-1, scheduling_strategy=here)(Depot).remote()
        data = ray.data.from_items(items, override_num_blocks=min(len(items), _BLOCKS))
        del items
        _configure(data.context)
        pool = ray.data.ActorPoolStrategy(
            size=count,
            max_concurrent_calls_per_actor=2,  # one encodes while the other draws
            max_tasks_in_flight_per_actor=2,
            enable_true_multi_threading=True,
        )
        # Ray 2.61 deprecates max_task_retries here, and offers nothing in its place.
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
        drawn = data.map_batches(
            _Actor,
            batch_size=None,
            compute=pool,
            fn_constructor_args=(job, depot),
            num_cpus=cores,
            num_gpus=gpus,
            max_task_retries=_RETRIES,
        )
        try:
            for block in drawn.iter_batches(batch_size=None, prefetch_batches=0):
                for outcome in map(pickle.loads, block["outcome"]):
                    if isinstance(outcome, Exception):
                        raise BytefusionError(f"On a worker: {outcome}")
                    yield outcome
        except ray.exceptions.RayError as error:
            raise BytefusionError(
                f"Ray failed: {error}\nEvery machine needs bytefusion {__version__}. "
                "The images so far are kept; run the same command to go on."
            ) from error


def is_local_cluster(address: str) -> bool:
    """Return whether `on_ray` would start its workers on this machine."""
    return address == "local" and not ray.is_initialized()


class _Actor:
    def __init__(self, job: _Job, depot: Any) -> None:
        self._job, self._depot, self._turn = job, depot, threading.Lock()
        self._worker: Worker | None = None
        own = logging.getLogger("bytefusion")
        own.addHandler(logging.StreamHandler())
        own.setLevel(logging.INFO)
        own.propagate = False

    def __call__(self, block: dict[str, Any]) -> Iterator[dict[str, list[bytes]]]:
        for task in map(pickle.loads, block["task"]):
            try:
                with self._turn:
                    self._worker = self._worker or self._start()
                    outcome = self._worker(task)
                result: Outcome | Exception = outcome.packed()
            except Exception as error:  # no fault of a row's, so the driver ends the run
                result = BytefusionError(str(error) or repr(error))
            yield {"outcome": [pickle.dumps(result)]}

    def _start(self) -> Worker:
        model, settings = self._job.model, self._job.settings
        if self._job.version != __version__:
            raise BytefusionError(f"It has bytefusion {__version__}, not {self._job.version}.")
        store = SharedStore(settings, self._depot)
        checkpoint = open_checkpoint(model, settings)
        build_hash = compute_build_hash(checkpoint, get_explicit_settings(settings), store)
        if build_hash != self._job.build_hash:
            raise BytefusionError(
                "The model's files, or others that the options name, differ from the driver's. "
                "Put the same files at the same paths on every machine."
            )
        stages = Stages(model, settings)
        stages.store = store
        stages.warn_of_emulation()
        return Worker(stages)


@contextmanager
def private_cluster() -> Iterator[None]:
    """A cluster that starts within this listens on loopback only, and asks nobody anything.

    Ray 2.61 otherwise listens on the network. And with no dashboard and no usage statistics it
    still starts their process, which asks the cloud providers' metadata addresses where it is.
    """
    with (
        patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        patch("ray._private.services.start_api_server", lambda *_, **__: (None, None)),
    ):
        yield


@contextmanager
def _connected(address: str) -> Iterator[None]:
    if ray.is_initialized():  # by the program that calls us
        yield
        return
    if "://" in address:
        raise BytefusionError(
            "Ray Data does not run through Ray Client. Run this on a machine of the cluster, "
            "with --ray auto."
        )
    quiet: dict[str, Any] = {"logging_level": logging.ERROR}
    try:
        if address == "local":
            with private_cluster():
                ray.init(address, include_dashboard=False, **quiet)
        else:
            with patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"):
                ray.init(address, **quiet)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise BytefusionError(f"Cannot connect to Ray at {address}: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()


def _configure(context: Any) -> None:
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    context.enable_progress_bars = context.print_on_execution_start = False
    context.target_max_block_size = 1  # so that each image comes back as soon as it is drawn
    context.max_errored_blocks = -1  # the ledger sees which rows never came
    context.execution_no_progress_timeout_s = -1  # a build can take longer than its half hour


def _layout(settings: BuildSettings, workers: int | None) -> tuple[int, int, int]:
    """How many workers there are, and each one's cores and GPUs."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    if gpus and wants_gpu(settings):
        if workers and workers > gpus:
            raise BytefusionError(f"--workers {workers} is more than the cluster's {gpus} GPUs.")
        cores = min(int(node.get("CPU", 0) // node["GPU"]) for node in nodes if node.get("GPU"))
        return workers or gpus, min(cores, 2), 1
    machines = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
    count = workers or len(machines)
    sizes = itertools.takewhile(
        lambda size: sum(own // size for own in machines) >= max(count, 1), itertools.count(1)
    )
    if not (cores := max(sizes, default=0)):
        raise BytefusionError(f"The cluster has {sum(machines)} cores for {count or 1} workers.")
    return count, cores, 0


def _anchored_settings(settings: BuildSettings) -> BuildSettings:
    places = (own.name for own in fields(settings) if own.name not in _NAMES)
    return replace(settings, **{name: _anchored(getattr(settings, name)) for name in places})


def _anchored(value: Any) -> Any:
    """With whole paths, as a worker starts in another folder."""
    if isinstance(value, list | tuple):
        return type(value)(map(_anchored, value))
    named = isinstance(value, str) and value not in ("demo", *ALIASES) and os.path.exists(value)  # noqa: PTH110
    return expanded(value).absolute() if named or isinstance(value, os.PathLike) else value
