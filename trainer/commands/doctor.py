"""command=doctor: tries everything that the configured job needs, and says what to mend."""

import platform
import shutil
import socket
import sys
import tempfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from trainer.cli.jobs import Job
from trainer.commands.context import Context
from trainer.commands.parts import build_source, open_split
from trainer.commands.train import prepare
from trainer.commands.trained import check_output, writing
from trainer.distributed import inspection
from trainer.engine.loader import load
from trainer.engine.replicas import compare_replicas
from trainer.engine.state import TrainingState
from trainer.errors import JobError, UserError, first_line, some
from trainer.report.tables import aligned
from trainer.storage.checkpoints import CheckpointWriter, newest_checkpoint
from trainer.storage.files import write_json
from trainer.storage.run_folder import RunFolder

_NCCL_SHARED_BYTES = 32 << 20  # a rough allowance for each GPU rank


class Check(NamedTuple):
    name: str
    status: str  # pass, warn or fail
    detail: str
    remedy: str = ""


def run(job: Job, context: Context) -> int:
    world = context.world
    output = check_output(job, None, (".json",)) if job.config.output else None
    checks = [_versions(), Check("devices", "pass", some(context.device_map, 16))]
    if _attempt("link probe", checks, lambda: _connect(job, context)):
        checks += [_link(link) for link in inspection.measure_links(world)]
        checks += _on_each_machine(context, _machine_settings(world.on_gpu))
        _try_job(job, context, checks, output)
    if context.meeting.launch.rank == 0:
        _publish(checks, output)
    context.meeting.decide(None)  # torchrun would end rank 0 as soon as another rank exits with a failure
    return int(any(check.status == "fail" for check in checks))


def _attempt(name: str, checks: list[Check], work: Callable[[], Check]) -> bool:
    try:
        checks.append(work())
    except JobError as error:
        checks.append(Check(name, "fail", error.message, error.advice))
    except UserError as error:
        checks.append(Check(name, "fail", str(error)))
    return checks[-1].status != "fail"


def _versions() -> Check:
    detail = f"Python {platform.python_version()}, torch {torch.__version__}, CUDA {torch.version.cuda}"
    detail += "".join(f", {name} {metadata.version(name)}" for name in ("hydra-core", "tensorboard"))
    try:
        import torchvision
    except Exception as error:
        return Check(
            "versions",
            "warn",
            f"{detail}; torchvision: {first_line(error)}",
            "Install the torchvision made for this torch.",
        )
    return Check("versions", "pass", f"{detail}, torchvision {torchvision.__version__}")


def _connect(job: Job, context: Context) -> Check:
    context.connect(job.config)
    if context.link_fallbacks:
        settings = " ".join(f"{name}=1" for name in context.link_fallbacks)
        return Check(
            "link probe",
            "warn",
            f"passed only with {settings}",
            "Turn off the IOMMU and PCIe ACS for full speed.",
        )
    if context.world.size == 1:
        return Check("link probe", "pass", "one rank has no links; start under torchrun to try them")
    if not job.config.distributed.probe_timeout:
        return Check("link probe", "warn", "turned off", "Set distributed.probe_timeout=60.")
    return Check("link probe", "pass", "all-reduce and broadcast gave the right values")


def _link(link: inspection.Link) -> Check:
    name = "link {}-{}".format(*link.ranks)
    if not link.intact:
        return Check(name, "fail", "the data came back changed", "Try NCCL_P2P_DISABLE=1; check the IOMMU and ACS.")
    return Check(name, "pass", f"latency {link.latency_ms:.3f} ms, bandwidth {link.gigabytes_per_second:.2f} GB/s")


def _machine_settings(on_gpu: bool) -> list[Check]:
    findings = (
        (
            "IOMMU",
            inspection.translating_iommu_groups(),
            "groups translate",
            "Boot with iommu=pt, or set NCCL_P2P_DISABLE=1.",
        ),
        (
            "PCIe ACS",
            inspection.redirecting_bridges(),
            "bridges redirect",
            "Turn ACS off (not in a VM), or set NCCL_P2P_DISABLE=1.",
        ),
    )
    checks = []
    for name, count, what, remedy in findings:
        detail = "not readable here" if count is None else f"{count} {what} transfers"
        if on_gpu and count != 0:
            checks.append(Check(name, "warn", detail, remedy if count else "Run as root, with lspci installed."))
        else:
            checks.append(Check(name, "pass", detail + ("" if on_gpu else "; matters only between GPUs")))
    return checks


def _on_each_machine(context: Context, mine: list[Check]) -> list[Check]:
    """For each check, the worst that any rank found."""
    everyone = context.world.gather((socket.gethostname(), mine))
    worst = []
    for place in range(len(mine)):
        host, found = max(everyone, key=lambda entry: ("pass", "warn", "fail").index(entry[1][place].status))
        check = found[place]
        worst.append(check if check.status == "pass" else check._replace(detail=f"on {host}: {check.detail}"))
    return worst


def _try_job(job: Job, context: Context, checks: list[Check], output: Path | None) -> None:
    found: list[Check] = []
    _attempt("data", found, lambda: _data(job))
    checks += _on_each_machine(context, found)
    if checks[-1].status == "fail":
        return
    states: list[TrainingState] = []
    try:
        stepped = _attempt("one step", checks, lambda: _step(job, context, states))
    except Exception as error:
        checks.append(
            Check("one step", "fail", f"{type(error).__name__}: {first_line(error)}", "See the verdict below.")
        )
        _publish(checks, output, context)
        raise
    if not stepped:
        # The fault may be this rank's alone, with the others waiting for it: only the watch can end them.
        _publish(checks, output, context)
        raise JobError("doctor", "a step of the job failed", checks[-1].remedy or checks[-1].detail)
    checks += _on_each_machine(context, [_shared_memory(job, context, states[0])])
    content = states[0].capture()
    checks += context.world.on_first(lambda: _storage(job, context, content))


def _data(job: Job) -> Check:
    source = build_source(job.config)
    info = source.describe({})
    splits = {name: open_split(source, name, info) for name in ("train", "val", "test")}
    detail = ", ".join(f"{name} {len(split):,}" for name, split in splits.items() if split is not None)
    detail += f"; {len(info.classes)} classes" if info.classes else ""
    if splits["val"] is None:
        return Check(
            "data",
            "warn",
            f"{detail}; no validation split",
            "Add one, or nothing tells how good the model is.",
        )
    return Check("data", "pass", detail)


def _step(job: Job, context: Context, states: list[TrainingState]) -> Check:
    world = context.world
    state, _, _ = prepare(job, context)
    states.append(state)
    stepper = state.stepper
    result = stepper.run(0, stepper.loader.read(stepper.plan.slots(0, world.rank, world.size))).get()
    compare_replicas(stepper.model, world)
    if result.non_finite:
        return Check("one step", "fail", "the loss or gradient is not finite", "Check the data for NaN and infinity.")
    loss = result.loss_sum / result.weight if result.weight else 0.0
    return Check("one step", "pass", f"loss {loss:.4g}, peak memory {world.peak_memory_bytes() / 2**20:,.0f} MB")


def _space(name: str, free: int, need: int, remedy: str) -> Check:
    status = "fail" if free < need else "warn" if free < 2 * need else "pass"
    return Check(
        name,
        status,
        f"{free / 2**20:,.0f} MB free, about {need / 2**20:,.1f} MB needed",
        remedy * (status != "pass"),
    )


def _bytes_in(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))


def _shared_memory(job: Job, context: Context, state: TrainingState) -> Check:
    config, stepper = job.config, state.stepper
    batch = _bytes_in(load(stepper.loader.split, stepper.plan.slots(0)[0]).batch)
    # Training's and validation's workers each hold their batches in flight.
    per_rank = 2 * config.data.get("workers", 0) * (config.loader.prefetch + 1) * batch
    need = context.meeting.launch.local_size * (per_rank + context.world.on_gpu * _NCCL_SHARED_BYTES)
    free = shutil.disk_usage("/dev/shm" if Path("/dev/shm").is_dir() else tempfile.gettempdir()).free
    return _space("/dev/shm", free, need, "Enlarge it (docker --shm-size), or lower data.workers.")


def _storage(job: Job, context: Context, content: dict[str, Any]) -> list[Check]:
    wanted = job.folder.path if job.folder else Path("runs").absolute()
    place = next(path for path in (wanted, *wanted.parents) if path.exists())
    # AdamW's state appears with the first step; beside the kept steps lie best.pt and the one being written.
    need = _bytes_in(content) * (job.config.checkpoint.keep + 2)
    checks = [
        _space(
            "disk space",
            shutil.disk_usage(place).free,
            need,
            "Free some, lower checkpoint.keep, or move run.dir.",
        )
    ]

    def save_and_reload() -> Check:
        try:
            with tempfile.TemporaryDirectory(dir=place, prefix=".doctor-") as scratch:
                folder = RunFolder(scratch)
                folder.checkpoints.mkdir()
                writer = CheckpointWriter(folder, 1, content["model"], context.world.beacon.flag)
                writer.start(content, is_best=False)
                writer.wait()
                _, loaded = newest_checkpoint(folder) or (None, {})
        except OSError as error:
            return Check(
                "save and reload",
                "fail",
                f"{place}: {error.strerror}",
                "Name a run.dir that you can write to.",
            )
        tensors = {name: value for name, value in content["model"].items() if isinstance(value, torch.Tensor)}
        if all(torch.equal(value.cpu(), loaded["model"][name]) for name, value in tensors.items()):
            return Check("save and reload", "pass", f"the weights came back the same from {place}")
        return Check("save and reload", "fail", "the weights came back changed", f"Check the disk under {place}.")

    _attempt("save and reload", checks, save_and_reload)
    return checks


def _publish(checks: list[Check], output: Path | None, racing: Context | None = None) -> None:
    """With `racing`, several ranks may come here, and the first one speaks."""
    if racing and racing.meeting.launch.distributed and racing.meeting.store.add("doctor-published", 1) > 1:
        return
    rows: list[list[str]] = []
    for check in checks:
        rows += [
            [check.status.upper(), check.name, check.detail],
            *([["", "", check.remedy]] if check.remedy else []),
        ]
    sys.stdout.write(aligned(rows) + "\n")
    sys.stdout.flush()
    if output:
        with writing(output):
            output.parent.mkdir(parents=True, exist_ok=True)
            passed = all(check.status != "fail" for check in checks)
            write_json(output, {"passed": passed, "checks": [check._asdict() for check in checks]})
