"""The default commands at Llama-3-8B's shape, as counts on fake tensors. `counting/jobs.py` says what is counted."""

import re

import numpy as np
import pytest
import torch
import transformers
from counting import jobs
from inprocess import here

from trainer.assembly.memory.needs import GB
from trainer.errors import UserError

BLOCKS = jobs.LLAMA_3_8B["num_hidden_layers"]


def at_full_depth(count):
    """All blocks are alike, so two shallow models give the count of the deep one in a fifth of the time."""
    few, more = (np.array(count(blocks), float) for blocks in (2, 3))
    return few + (BLOCKS - 2) * (more - few)


def estimated(words, ranks, gigabytes, capsys):
    capsys.readouterr()
    here(*words, "command=estimate", f"estimate.ranks={ranks}", f"estimate.gpu_gb={gigabytes}")
    output = capsys.readouterr().out
    (strategy,) = re.findall(r"would choose (\w+)", output)
    return strategy, float(re.search(rf"^\s*{strategy} .* (\S+) +yes", output, re.M)[1])


@pytest.mark.parametrize(("experiment", "method", "ranks", "gigabytes"), jobs.CASES)
def test_a_default_command_fits_or_is_refused_and_the_estimate_is_true(experiment, method, ranks, gigabytes, capsys):
    jobs.write_model()
    if (method, ranks) == ("full", 1):
        with pytest.raises(UserError, match=r"It would fit with model.lora_rank=16, or on \d ranks"):
            jobs.plan_longest(experiment, method, ranks, gigabytes)
        return
    words, plan = jobs.plan_longest(experiment, method, ranks, gigabytes)
    assert plan.workload.longest == 4096 * (2 if experiment == "dpo" else 1)
    peak = at_full_depth(lambda blocks: jobs.count_peak(plan, blocks)) / GB
    assert peak < {80: 72, 24: 21}[gigabytes]
    assert estimated(words, ranks, gigabytes, capsys) == (plan.need.strategy, pytest.approx(peak, rel=0.1))


@pytest.mark.filterwarnings("error:FSDP2-wrapped module")
@pytest.mark.parametrize(("method", "ranks", "kernels", "traffic"), [("full", 8, 3300, 330), ("LoRA", 1, 5700, 320)])
def test_a_typical_step_keeps_to_its_kernels_and_traffic(method, ranks, kernels, traffic):
    jobs.write_model()
    plan = jobs.plan_typical(method, ranks)
    assert [plan.sampler.work(each) for each in plan.sampler.micro_batches(0)] == [5556] * ranks
    meter = jobs.count_step(plan)
    assert 1000 < meter.kernels <= kernels and 100 * GB < meter.traffic <= traffic * GB
    assert (meter.waits, meter.unaligned) == (0, 0)


def test_the_meter_sees_an_unaligned_product_and_the_head_has_none_for_any_tokens():
    from counting.meter import Meter
    from torch._subclasses.fake_tensor import FakeTensorMode

    from trainer.tasks.language.log_probabilities import Transform, log_probabilities

    def unaligned(width, tokens, vocabulary):
        meter = Meter()
        with FakeTensorMode(), meter.running():
            head, hidden = torch.nn.Linear(width, vocabulary, bias=False), torch.empty(tokens, width)
            with torch.autocast("cpu", torch.bfloat16):
                found = log_probabilities(head, head, vocabulary, Transform(), hidden, torch.zeros(tokens).long())
            found.log_probabilities.sum().backward()
        return meter.unaligned

    assert [unaligned(*shape, 32_000) for shape in ((2560, 1001), (3584, 5555), (896, 23_001))] == [0, 0, 0]
    assert unaligned(768, 2001, 50_257) <= 4 < unaligned(771, 2001, 50_257)  # only the part with the one odd word


def test_the_default_batch_keeps_eight_ranks_busy_on_50_000_chats():
    jobs.write_model()
    plan = jobs.plan_many_chats()
    assert (plan.workload.config.train.batch_size, plan.workload.longest) == (64, 4096)
    assert jobs.mean_load(plan.sampler, 8) >= 0.9


def test_the_estimate_of_a_mixture_with_adapters_counts_its_experts(capsys):
    transformers.MixtralConfig(num_hidden_layers=4).save_pretrained("mixture")
    here("experiment=sft", "model.name=mixture", "model.lora_rank=16", "command=estimate", "estimate.gpu_gb=10")
    output = capsys.readouterr().out
    with torch.device("meta"):
        base = transformers.MixtralForCausalLM(transformers.MixtralConfig(num_hidden_layers=4)).num_parameters()
    every, trained = (int(count.replace(",", "")) for count in re.search(r"(\S+) parameters \((\S+)", output).groups())
    assert every - trained == base and "It does not fit" in output and "guess" not in output
