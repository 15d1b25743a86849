"""Leaving the caller's process and model as they were found."""

import faulthandler
import logging
import multiprocessing
import os
import random
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import psutil
import torch
from torch import nn
from tqdm import tqdm

from trainer.compat import tree_map_only, with_versions_of
from trainer.compat.transformers import kernel_fetchers, set_fetching
from trainer.device import host

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGURG, signal.SIGCHLD)


@contextmanager
def borrowed_process() -> Iterator[None]:
    logger = logging.getLogger("trainer")
    cudnn = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul
    with ExitStack() as undo, warnings.catch_warnings():
        for owner, names in (
            (logger, ("handlers", "propagate")),
            (cudnn, ("benchmark", "allow_tf32")),
            (matmul, ("allow_tf32",)),
            (tqdm, ("monitor_interval",)),
        ):
            for name in names:
                with suppress(RuntimeError):  # torch refuses to read these once its newer TF32 setting is in use
                    undo.callback(_reset, owner, name, getattr(owner, name))
        undo.callback(multiprocessing.set_start_method, multiprocessing.get_start_method(allow_none=True), force=True)
        undo.callback(logger.setLevel, logger.level)
        undo.callback(sys.path.__setitem__, slice(None), list(sys.path))
        undo.callback(_restore_environment, dict(os.environ))
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        undo.callback(_restore_determinism, torch.are_deterministic_algorithms_enabled(), warn_only)
        undo.callback(_restore_affinity, host.allowed_cores())
        undo.callback(_restore_fault_handler, faulthandler.is_enabled())
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if (handler := signal.getsignal(number)) is not None:
                    undo.callback(signal.signal, number, handler)
        yield


def _reset(owner: object, name: str, value: object) -> None:
    if getattr(owner, name) != value:
        setattr(owner, name, value)


def _restore_determinism(enabled: bool, warn_only: bool) -> None:
    if torch.are_deterministic_algorithms_enabled() != enabled:
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)


def _restore_environment(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)


def _restore_affinity(cores: set[int]) -> None:
    if cores != host.allowed_cores():
        for thread in psutil.Process().threads():
            with suppress(OSError):
                os.sched_setaffinity(thread.id, cores)


def _restore_fault_handler(was_enabled: bool) -> None:
    faulthandler.unregister(signal.SIGUSR2)
    faulthandler.disable()
    if was_enabled:
        faulthandler.enable(2)  # faulthandler does not tell which file it wrote to, so use stderr


@contextmanager
def borrowed_model(model: nn.Module) -> Iterator[None]:
    """Restore the model's device, layout, modes and requires_grad flags afterwards, so that only its values change."""
    modes = {module: module.training for module in model.modules()}
    known = [parameter for parameter in model.parameters() if not nn.parameter.is_lazy(parameter)]
    forms = {parameter: (parameter.requires_grad, parameter.is_contiguous()) for parameter in known}
    devices = {parameter.device for parameter in known}
    fetchers = kernel_fetchers(model)
    try:
        yield
    finally:
        set_fetching(fetchers, True)
        for module, training in modes.items():
            module.training = training
        with suppress(RuntimeError):  # its GPU may have failed
            for parameter, (trained, contiguous) in forms.items():
                parameter.requires_grad_(trained)
                if contiguous and parameter.ndim == 4:
                    parameter.data = parameter.data.flatten().view(parameter.shape)
            if len(devices) == 1:
                model.to(devices.pop())


@contextmanager
def unchanged(model: nn.Module | None) -> Iterator[None]:
    """Restore the model's values too. They wait on the host meanwhile, since a GPU may have no room for a copy."""
    if model is None:
        yield
        return
    state = model.state_dict()
    held = {name: value for name, value in state.items() if not nn.parameter.is_lazy(value)}
    held = tree_map_only(torch.Tensor, lambda tensor: tensor.to("cpu", copy=True), held)
    with borrowed_model(model):
        try:
            yield
        finally:
            with suppress(RuntimeError):  # its GPU may have failed
                model.load_state_dict(with_versions_of(state, held), strict=False)
