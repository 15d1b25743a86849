"""experiment=grpo at Llama-3-8B's shape, as counts on fake tensors."""

import pytest
from counting import jobs
from test_counts import at_full_depth, estimated

from trainer.assembly.memory.needs import GB


@pytest.mark.parametrize("prompt_tokens", jobs.PROMPT_LENGTHS)
def test_the_default_command_with_adapters_fits_80_gb_with_its_cache(prompt_tokens, capsys):
    jobs.write_model()
    words, plan = jobs.plan_grpo(prompt_tokens)
    assert plan.workload.longest == prompt_tokens + 512
    of_sampling, of_a_pass = at_full_depth(lambda blocks: jobs.count_rollout(plan, blocks)) / GB
    assert max(of_sampling, of_a_pass) < 72
    assert (plan.need.state + plan.need.sampling.memory) / GB == pytest.approx(of_sampling, rel=0.1)
    assert estimated(words, 1, 80, capsys) == ("ddp", pytest.approx(max(of_sampling, of_a_pass), rel=0.1))
