"""The doctor tries everything that the configured job needs, and says what to fix."""

import platform
import shutil
import socket
import tempfile
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from trainer.assembly.data import build_source, names_of
from trainer.assembly.model import build_outline
from trainer.assembly.parts import open_splits
from trainer.checkpoint.files import CheckpointWriter, newest_checkpoint
from trainer.compat import tree_leaves
from trainer.config.job import Job
from trainer.config.options import is_hub_model
from trainer.device import host
from trainer.doctor import inspection
from trainer.doctor.fast_paths import check_fast_paths
from trainer.errors import JobError, UserError, first_line, headline, some
from trainer.interfaces.model import give_tokenizer
from trainer.report.checks import Check
from trainer.runtime.session import Session
from trainer.storage.run_folder import RunFolder
from trainer.training.trainer import Trainer
from trainer.trials.against_plain import AgainstPlain
from trainer.trials.bench import Bench

_NCCL_SHARED_BYTES = 32 << 20  # a rough allowance for each GPU rank


def check_up(job: Job, session: Session, checks: list[Check]) -> None:
    """Run all checks. Results are appended to `checks`, so that they survive the exception of a failed step."""
    world = session.world
    checks.append(_versions())
    if session.unfit_torch:
        checks.append(Check("torch and the GPUs", "fail", session.unfit_torch))
    elif _attempt("link probe", checks, lambda: _connect(job, session)):
        checks.append(Check("devices", "pass", some(session.device_map, 16)))
        checks += [_link(link) for link in inspection.measure_links(world)]
        checks += _on_each_machine(session, _machine_settings(world.on_gpu))
        check_fast_paths(job, session, checks)
        _try_job(job, session, checks)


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


def _connect(job: Job, session: Session) -> Check:
    session.connect(job.config)
    if session.link_fallbacks:
        settings = " ".join(f"{name}=1" for name in session.link_fallbacks)
        return Check(
            "link probe", "warn", f"passed only with {settings}", "Turn off the IOMMU and PCIe ACS for full speed."
        )
    if session.world.size == 1:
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


def _on_each_machine(session: Session, mine: list[Check]) -> list[Check]:
    """Return, for each check, the worst result that any rank found."""
    everyone = session.world.all_gather_object((socket.gethostname(), mine))
    worst = []
    for place in range(len(mine)):
        name, found = max(everyone, key=lambda entry: ("pass", "warn", "fail").index(entry[1][place].status))
        check = found[place]
        worst.append(check if check.status == "pass" else check._replace(detail=f"on {name}: {check.detail}"))
    return worst


def _try_job(job: Job, session: Session, checks: list[Check]) -> None:
    found: list[Check] = []
    _attempt("data", found, lambda: _data(job))
    checks += _on_each_machine(session, found)
    if checks[-1].status == "fail":
        return
    prepared: list[Trainer] = []
    try:
        stepped = _attempt("one step", checks, lambda: _step(job, session, prepared))
    except Exception as error:
        checks.append(Check("one step", "fail", headline(error), "See the verdict below."))
        raise
    if not stepped:
        # The fault may be this rank's alone, with the others waiting for it: only the watchdog can end them.
        raise JobError("doctor", "a step of the job failed", checks[-1].remedy or checks[-1].detail)
    checks += _on_each_machine(session, [_shared_memory(job, session, prepared[0])])
    checks += session.world.on_first(partial(_storage, job, session, prepared.pop().state.state_dict()))
    session.cleanup.close()
    with Bench(job, session) as bench:  # command=verify begins with this, over more steps
        checks += AgainstPlain(job, bench, steps=1).checks()


def _data(job: Job) -> Check:
    source = build_source(job)
    info = source.describe({})
    if is_hub_model(job.config.model):
        give_tokenizer(info, build_outline(job, info, job.saved is not None, with_tokenizer=True))
    splits = open_splits(source, source.split_names, info)
    detail = ", ".join(f"{name} {len(split):,}" for name, split in splits.items())
    detail += f"; {len(info.classes)} classes" if info.classes else ""
    if not names_of("val", splits):
        return Check(
            "data", "warn", f"{detail}; no validation split", "Add one, or nothing tells how good the model is."
        )
    return Check("data", "pass", detail)


def _step(job: Job, session: Session, prepared: list[Trainer]) -> Check:
    world = session.world
    trainer = Trainer(job, session)
    prepared.append(trainer)
    (result,) = trainer.rehearse(1)
    trainer.state.strategy.check_replicas(trainer.state.trained)
    if result.non_finite:
        return Check("one step", "fail", "the loss or gradient is not finite", "Check the data for NaN and infinity.")
    loss = result.loss_sum / result.weight if result.weight else 0.0
    return Check("one step", "pass", f"loss {loss:.4g}, peak memory {world.peak_memory_bytes() / 2**20:,.0f} MB")


def _space(name: str, free: int, need: int, remedy: str) -> Check:
    detail = f"{free / 2**20:,.0f} MB free, about {need / 2**20:,.1f} MB needed"
    if free >= 2 * need:
        return Check(name, "pass", detail)
    return Check(name, "fail" if free < need else "warn", detail, remedy)


def _bytes_in(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))


def _shared_memory(job: Job, session: Session, trainer: Trainer) -> Check:
    config = job.config
    batch = _bytes_in(trainer.loaders["train"].peek(trainer.sampler.micro_batches(0)[0]))
    per_rank = session.worker_count * (config.loader.prefetch + 1) * batch
    need = session.rendezvous.launch.local_size * (per_rank + session.world.on_gpu * _NCCL_SHARED_BYTES)
    return _space("/dev/shm", host.free_shared_memory(), need, "Enlarge it (docker --shm-size), or lower data.workers.")


def _storage(job: Job, session: Session, content: dict[str, Any]) -> list[Check]:
    wanted = job.folder.path if job.folder else Path("runs").absolute()
    place = next(path for path in (wanted, *wanted.parents) if path.exists())
    # The size includes AdamW's state from the first step. The two extra files are best.pt and the one being written.
    need = _bytes_in(content) * (job.config.checkpoint.keep + 2)
    checks = [
        _space("disk space", shutil.disk_usage(place).free, need, "Free some, lower checkpoint.keep, or move run.dir.")
    ]

    def save_and_reload() -> Check:
        try:
            with tempfile.TemporaryDirectory(dir=place, prefix=".doctor-") as scratch:
                folder = RunFolder(scratch)
                folder.checkpoints.mkdir()
                writer = CheckpointWriter(folder, 1, content["model"], session.world.heartbeat.flag)
                writer.start(content, is_best=False)
                writer.wait()
                _, loaded = newest_checkpoint(folder) or (None, {})
        except OSError as error:
            return Check(
                "save and reload", "fail", f"{place}: {error.strerror}", "Name a run.dir that you can write to."
            )
        tensors = {name: value for name, value in content["model"].items() if isinstance(value, torch.Tensor)}
        if all(torch.equal(value.cpu(), loaded["model"][name]) for name, value in tensors.items()):
            return Check("save and reload", "pass", f"the weights came back the same from {place}")
        return Check("save and reload", "fail", "the weights came back changed", f"Check the disk under {place}.")

    _attempt("save and reload", checks, save_and_reload)
    return checks
