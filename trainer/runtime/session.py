"""A Session is what a job runs in: the connected ranks, their devices and the watchdog."""

import logging
import os
import socket
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

import psutil
import torch

from trainer.config.schema import Config
from trainer.device import cuda, drivers, host
from trainer.device.choice import check_visible_devices, choose_device, fastest_precision
from trainer.errors import UserError, some
from trainer.parallel.probe import verify_links
from trainer.parallel.rendezvous import Rendezvous
from trainer.parallel.world import World
from trainer.protocols import DataInfo
from trainer.report.logs import RankLog
from trainer.watch.client import Watch

log = logging.getLogger(__name__)


@dataclass
class Session:
    """A rank's connection to the others, its device and its watchdog. The jobs of a sweep share one."""

    rendezvous: Rendezvous
    watch: Watch
    logs: RankLog
    world: World
    device_map: list[str] = field(default_factory=list)
    link_fallbacks: list[str] = field(default_factory=list)
    stop_signal: int | None = None
    unfit_torch: str | None = None
    restart_after: dict[str, int] = field(default_factory=dict)  # a step, by run folder
    embedded_since: float | None = None  # when a Python call began; the process is then the caller's
    worker_count: int = 0
    wants_restart: bool = False
    is_unfinished: bool = False  # a run has stopped before its end
    cleanup: ExitStack = field(default_factory=ExitStack)  # closed after each job
    allowed_cores: set[int] = field(default_factory=host.allowed_cores)  # before any pinning
    _default_threads: int = field(default_factory=torch.get_num_threads)

    @classmethod
    def choose(cls, rendezvous: Rendezvous, watch: Watch, logs: RankLog, config: Config) -> "Session":
        """Choose each rank's device, without touching it yet."""
        unfit = None
        if config.devices != "cpu":
            check_visible_devices()
            unfit = drivers.unfit_torch()
        try:
            device = choose_device(config.devices, rendezvous.launch, config.distributed.share_gpus)
        except UserError as error:
            raise UserError(unfit or str(error)) from None
        watch.describe(device=str(device))
        session = cls(rendezvous, watch, logs, World(device, watch.heartbeat))
        session.unfit_torch = next(
            filter(None, rendezvous.decide(unfit and f"on {socket.gethostname()}, {unfit}")), None
        )
        if device.type == "cpu" and session.unfit_torch:
            log.warning("THIS JOB RUNS ON THE CPU: %s", session.unfit_torch)
        elif device.type == "cpu" and config.devices == "auto":
            log.info("no GPU found, so this job runs on the CPU")
        return session

    def connect(self, config: Config) -> None:
        world = self.world
        launch = self.rendezvous.launch
        if launch.distributed and launch.one_node:  # nothing then needs to listen on the network
            loopback = socket.if_indextoname(1)
            os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)
        if world.on_gpu:
            if self.unfit_torch:
                raise UserError(self.unfit_torch)
            cuda.prepare_environment()
            if config.distributed.share_gpus:
                cuda.allow_sharing(launch)
        self.link_fallbacks = verify_links(self.rendezvous, world.device, config.distributed, self.watch.heartbeat)
        self.watch.start_helper()  # after the probe: forking is safest with no other thread
        world.join(self.rendezvous)
        self.watch.first_unfinished_step = world.first_unfinished_step
        if launch.distributed:
            self.watch.dump_flight_record = world.flight_record
        self._map_devices()

    def _map_devices(self) -> None:
        world = self.world
        remark = None
        mine = f"rank {world.rank}: {socket.gethostname()} {world.device}"
        self.watch.describe(launch_blocking=cuda.blocks_launches())
        if world.on_gpu:
            address, uuid = cuda.identity(world.device)
            self.watch.describe(gpu_uuid=uuid)
            mine = f"{mine} ({address})"
            remark = drivers.other_numbering(world.device.index, address)
        self.device_map, remarks = map(list, zip(*world.all_gather_object((mine, remark)), strict=True))
        log.info("%s", some(self.device_map, 16))
        if any(remarks):
            log.warning("%s", next(filter(None, remarks)))

    def close(self) -> None:
        self.watch.heartbeat.enter("exit")
        self.cleanup.close()
        self.world.leave()

    def abandon(self) -> None:
        """Clean up after a failure, without waiting for any other rank or for the GPU."""
        self.world.marks.close()
        try:
            self.cleanup.close()  # NCCL cannot end its groups while a graph holds their kernels
        finally:
            self.world.abandon()

    def precision(self, config: Config) -> str:
        if config.train.precision != "auto":
            return config.train.precision
        offers = set(self.world.all_gather_object(fastest_precision(self.world.device)))
        return offers.pop() if len(offers) == 1 else "fp32"

    def tune(self, config: Config, info: DataInfo, is_sharded: bool = False) -> None:
        """Tune the device, threads and cores. Call this after preparing the data, which may use every core."""
        world = self.world
        launch = self.rendezvous.launch
        world.begin_job(config.watch.gpu_marks and config.train.fast_paths)
        if world.on_gpu:
            self.cleanup.enter_context(cuda.tuned(config.train))
            if info.tokenizer is not None or not info.input_shape:  # the shapes may change with each batch
                self.cleanup.enter_context(cuda.without_cudnn_attention())
            if info.tokenizer is not None and config.train.fast_paths:
                self.cleanup.enter_context(cuda.growing_segments())
        else:
            if not launch.call and not is_sharded:  # it cannot be undone, and a sharded model is short of memory
                host.keep_freed_memory()
            # All ranks use the same number of threads. Sums depend on it, so the replicas would otherwise drift apart.
            torch.set_num_threads(1 if config.train.invariant else min(world.all_gather_object(self._thread_share())))
        if config.distributed.pin_cores and launch.distributed and self.allowed_cores:
            host.pin_cores(world.device, launch, self.allowed_cores)

    def _thread_share(self) -> int:
        launch = self.rendezvous.launch
        with suppress(psutil.Error):
            # torchrun sets OMP_NUM_THREADS=1 unless the user has set it, and that would leave most cores idle.
            if (
                launch.attempt_dir
                and launch.local_size > 1
                and "OMP_NUM_THREADS" not in psutil.Process(os.getppid()).environ()
            ):
                cores = min(len(self.allowed_cores) or 1, psutil.cpu_count(logical=False) or 1)
                return max(1, cores // launch.local_size)
        return self._default_threads

    def own_cores(self) -> float:
        return host.usable_cores(self.allowed_cores) / self.rendezvous.launch.local_size
