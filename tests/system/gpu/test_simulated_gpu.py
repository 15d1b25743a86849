"""The simulated GPU refuses what hardware refuses. Without that, the tests that run on it could not fail."""

import os
import pickle
import time

import pytest
import torch
from harness import CUSTOM, failure, in_own_process, line_of, on_simulated_gpu, solo
from torch.utils._python_dispatch import TorchDispatchMode

pytestmark = on_simulated_gpu
GPU = torch.device("cuda", 1)


def planted(fault):
    return (*CUSTOM, "model._target_=planted_on_gpu.Net", f"+model.fault={fault}", "+model.culprit=0", "run.dir=a")


def test_a_tensor_on_the_wrong_device_fails_the_job():
    assert solo(*planted("host_tensor")).code and "found cuda:2 and cpu" in failure("a")["message"]
    assert failure("a")["where"] == line_of("host_tensor", "planted_on_gpu")


def test_a_stray_context_on_the_first_gpu_fails_the_test():
    with pytest.raises(AssertionError, match="more than their own GPU"):
        solo(*planted("first_gpu")).ok()


def can_a_fork_use_cuda():
    if not (child := os.fork()):
        try:
            torch.ones(1, device=GPU)
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("question", ["is_available", "built_architectures"])
@in_own_process
def test_a_harmless_question_spoils_later_forks(question):
    from trainer import compat

    assert torch.cuda.device_count() == 5 and can_a_fork_use_cuda()
    getattr(torch.cuda if question == "is_available" else compat, question)()
    assert not torch.cuda.is_initialized() and not can_a_fork_use_cuda()


@in_own_process
def test_devices_gradients_pickles_and_generators():
    weight = torch.ones(2, requires_grad=True)
    result = (weight.to(GPU) * torch.tensor(2.0)).sum()
    result.backward()
    assert (result.device, weight.grad.device.type, pickle.loads(pickle.dumps(result.detach())).device) == (
        GPU,
        "cpu",
        GPU,
    )
    for mistake in (lambda: result + weight, lambda: result + torch.ones((), device="cuda:2"), result.detach().numpy):
        with pytest.raises((RuntimeError, TypeError), match="cuda:1"):
            mistake()
    torch.manual_seed(0)
    before, drawn = torch.get_rng_state(), torch.rand(3, device=GPU)
    torch.cuda.manual_seed_all(0)
    assert torch.equal(torch.get_rng_state(), before) and torch.equal(drawn, torch.rand(3, device=GPU))


@in_own_process
def test_a_dispatch_mode_sees_the_devices_in_both_passes():
    copies = []

    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.aten._to_copy.default:
                copies.append((args[0].device.type, (kwargs.get("device") or args[0].device).type))
            return operator(*args, **(kwargs or {}))

    layer, inputs = torch.nn.Linear(2, 2, bias=False).to(GPU), torch.ones(1, 2)
    with Copies():
        with torch.autocast("cuda", torch.bfloat16):
            outputs = layer(inputs.to(GPU))
        outputs.sum().backward()
        layer.weight.grad.cpu()
    assert copies == [("cpu", "cuda"), *[("cuda", "cuda")] * 3, ("cuda", "cpu")]


@in_own_process
def test_the_queue_runs_behind_the_host_and_streams_must_wait_for_each_other():
    torch.cuda.set_device(GPU)
    side, arrived, started = torch.cuda.Stream(), torch.zeros(1, pin_memory=True), time.monotonic()
    torch.cuda._sleep(int(3e9))
    values = torch.ones(1, device=GPU)
    arrived.copy_(values, non_blocking=True)
    assert not torch.cuda.current_stream().record_event().query() and arrived.tolist() == [0]
    with torch.cuda.stream(side):
        with pytest.raises(AssertionError, match="has not waited"):
            values + 1
        side.wait_stream(torch.cuda.default_stream())
        assert (values + 1).item() == 2
    assert time.monotonic() - started >= 2 and arrived.tolist() == [1]


@in_own_process
def test_memory_runs_out_and_the_cache_counts_as_used():
    os.environ["SIMULATED_MEMORY_MB"] = "10"
    held = torch.zeros(6 << 20, dtype=torch.uint8, device=GPU)
    with pytest.raises(torch.OutOfMemoryError):
        held + 1
    del held
    assert torch.cuda.mem_get_info(GPU)[0] == 4 << 20
    torch.cuda.empty_cache()
    assert torch.cuda.mem_get_info(GPU)[0] == 10 << 20


@in_own_process
def test_a_graph_freezes_the_hosts_values_and_keeps_no_tensor_alive():
    torch.cuda.set_device(GPU)
    total, step, graph = torch.zeros((), device=GPU), torch.tensor(1.0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total += step
    step += 10
    graph.replay()
    assert total.item() == 1
    del total
    with pytest.raises(torch.AcceleratorError, match="illegal memory access"):
        graph.replay()
