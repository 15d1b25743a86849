"""Which device a rank takes, and which precision suits it."""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from trainer.compat import cpu_has_bf16
from trainer.errors import UserError
from trainer.launcher import Launch

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(devices: Any, launch: Launch, share: bool = False) -> torch.device:
    if devices == "cpu":
        return torch.device("cpu")
    # device_count asks NVML. is_available would start the driver, and forked children could not use it.
    instances = mig_instances()
    present = len(instances) or torch.cuda.device_count()
    if devices == "auto" and not present:
        return torch.device("cpu")
    indices = list(range(present)) if devices == "auto" else devices
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    among = "" if visible is None else f" with CUDA_VISIBLE_DEVICES={visible}, which renumbers them from 0"
    if missing := [index for index in indices if index >= present]:
        raise UserError(
            f"devices={devices} names GPU {missing[0]}, but this machine shows {present} GPU(s){among}. "
            "Name GPUs that exist, or set devices=auto."
        )
    if launch.local_size > len(indices) and not share:
        raise UserError(
            f"{launch.local_size} ranks on this machine need as many GPUs, and devices={devices} gives "
            f"{len(indices)}{among}. Set --nproc_per_node={len(indices)}, devices=cpu or distributed.share_gpus=true."
        )
    index = indices[launch.local_rank % len(indices)]
    if instances:  # a process sees only the first instance that it is given
        os.environ["CUDA_VISIBLE_DEVICES"] = instances[index]
        index = 0
    return torch.device("cuda", index)


def mig_instances() -> list[str]:
    """List the MIG instances in CUDA_VISIBLE_DEVICES. torch cannot count them without starting the driver."""
    names = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")]
    return names if names[0].startswith("MIG-") else []


def check_visible_devices() -> None:
    """Refuse a GPU that is listed twice. CUDA would show no GPU at all, as if the machine had none."""
    named = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")]
    if len(set(named)) < len(named):
        raise UserError(f"CUDA_VISIBLE_DEVICES={','.join(named)} names a GPU twice. Name each GPU once.")


def fastest_precision(device: torch.device) -> str:
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        if major >= 8:
            return "bf16"
        return "fp16" if major == 7 else "fp32"
    return "bf16" if cpu_has_bf16() else "fp32"


def autocast(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if precision == "fp32" else torch.autocast(device.type, DTYPES[precision])
