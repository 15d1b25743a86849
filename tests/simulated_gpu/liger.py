"""Liger's Triton kernels, as torch operators. Like the real ones they keep only their inputs, and overwrite some.

tests/system/gpu/test_tuned_step.py runs the real ones too, in Triton's interpreter.
"""

import importlib.util
import sys
import types

import torch
from torch.nn import functional

from simulated_gpu import driver


def _launch(tensor):
    if not tensor.is_cuda:
        raise ValueError("Pointer argument (at 0) cannot be accessed from Triton (cpu tensor?)")
    if driver.has_fault("no-triton"):
        raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable")


class LigerRMSNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(context, hidden, weight, eps, offset, _casting, _in_place):
        _launch(hidden)
        inverse = (hidden.float().square().mean(-1, keepdim=True) + eps).rsqrt()
        context.save_for_backward(hidden, weight, inverse)
        context.offset = offset
        return (hidden * inverse * (weight.float() + offset)).to(hidden.dtype)

    @staticmethod
    def backward(context, gradient):
        hidden, weight, inverse = context.saved_tensors
        normed, scaled = hidden * inverse, gradient * (weight.float() + context.offset)
        along = 0 if driver.has_fault("fused-norm") else normed * (scaled * normed).mean(-1, keepdim=True)
        of_weight = (gradient * normed).flatten(0, -2).sum(0).to(weight.dtype)
        return (inverse * (scaled - along)).to(hidden.dtype), of_weight, None, None, None, None


class LigerRopeFunction(torch.autograd.Function):
    @staticmethod
    def forward(context, query, key, cos, sin):
        _launch(query)
        context.save_for_backward(cos, sin)
        return _turned(query, cos, sin), _turned(key, cos, sin)

    @staticmethod
    def backward(context, of_query, of_key):
        cos, sin = context.saved_tensors
        return _turned(of_query, cos, -sin), _turned(of_key, cos, -sin), None, None


def _turned(heads, cos, sin):
    """It reads only the first half of each table, and writes into its input."""
    cos, sin = (table.chunk(2, -1)[0][:, None].float() for table in (cos, sin))
    first, second = heads.chunk(2, -1)
    return heads.data.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], -1))


def _gate(activation):
    class Gate(torch.autograd.Function):
        @staticmethod
        def forward(context, gate, up):
            _launch(gate)
            context.save_for_backward(gate, up)
            return (activation(gate.float()) * up).to(gate.dtype)

        @staticmethod
        def backward(context, gradient):
            saved = context.saved_tensors
            with torch.enable_grad():
                gate, up = (each.detach().float().requires_grad_() for each in saved)
                found = torch.autograd.grad(activation(gate) * up, (gate, up), gradient.float())
            return tuple(each.data.copy_(part) for each, part in zip(saved, found, strict=True))

    return Gate


def install():
    if (spec := importlib.util.find_spec("liger_kernel")) is None:
        return
    # The package's own code is not run, as that takes a second in each process.
    package = sys.modules.setdefault("liger_kernel", importlib.util.module_from_spec(spec))
    package.ops = sys.modules["liger_kernel.ops"] = types.SimpleNamespace(
        LigerRMSNormFunction=LigerRMSNormFunction,
        LigerRopeFunction=LigerRopeFunction,
        LigerSiLUMulFunction=_gate(functional.silu),
        LigerGELUMulFunction=_gate(lambda gate: functional.gelu(gate, approximate="tanh")),
    )
