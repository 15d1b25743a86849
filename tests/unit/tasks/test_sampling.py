"""The noise and the samplers, against exact probabilities and a loop with no cache."""

import dataclasses
from contextlib import ExitStack

import architectures
import pytest
import scipy.stats
import torch
import transformers

from trainer.config.schema import Config
from trainer.interfaces.task import Setup
from trainer.tasks.language import sampling
from trainer.tasks.language.noise import as_keys, draw, seed_of_answer

CPU = torch.device("cpu")


@pytest.mark.parametrize("over", ["answers", "prompts", "positions"])
def test_tokens_are_drawn_with_their_probabilities(over):
    logits = 2 * torch.randn(600, generator=torch.Generator().manual_seed(0))
    logits[256:512] = -torch.inf
    expected = (logits.double() / 1.5).softmax(0)
    seeds = {
        "answers": [seed_of_answer(7, n) for n in range(20_000)],
        "prompts": range(20_000),
        "positions": range(100),
    }
    keys = as_keys(seeds[over], CPU)
    draws = [draw(logits.expand(len(keys), -1), keys, position, 1.5) for position in range(20_000 // len(keys))]
    tokens, log_probabilities = map(torch.cat, zip(*draws, strict=True))
    torch.testing.assert_close(log_probabilities, expected.log()[tokens].float())
    counts, is_common = torch.bincount(tokens, minlength=600), expected > 3e-4
    found, wanted = (torch.cat([each[is_common], each[~is_common].sum()[None]]) for each in (counts, 20_000 * expected))
    assert scipy.stats.chisquare(found, wanted).pvalue > 0.01 and not counts[256:512].any()


def request(**changes):
    prompts = [[3, 4, 5, 6, 7, 8, 9]] * 3 + [[10, 4]] * 3 + [[5]] * 2
    usual = {"max_new_tokens": 40, "temperature": 2.0, "stop_tokens": [11]}
    return sampling.SamplingRequest(prompts=prompts, seeds=list(range(8)), **usual | changes)


def without_cache(model, prompt, seed, wanted):
    tokens, log_probabilities = [], []
    while len(tokens) < wanted.max_new_tokens and not set(tokens[-1:]) & set(wanted.stop_tokens):
        logits = model(torch.tensor([prompt + tokens]), use_cache=False).logits[:, -1]
        tokens.append(int(draw(logits, as_keys([seed], CPU), len(tokens), wanted.temperature)[0]))
        log_probabilities.append(float((logits / wanted.temperature).log_softmax(1)[0, tokens[-1]]))
    return tokens, log_probabilities


def chosen_for(model):
    return sampling.choose_sampler(model, Setup(Config(), CPU, False, bool, ExitStack()))


def assert_as_without_cache(sampler, model):
    wanted = request()
    answers = sampler(model, wanted)
    for answer, prompt, seed in zip(answers, wanted.prompts, wanted.seeds, strict=True):
        tokens, log_probabilities = without_cache(model, prompt, seed, wanted)
        assert answer.tokens == tokens and answer.log_probabilities == pytest.approx(log_probabilities, abs=1e-4)
    assert len({len(answer.tokens) for answer in answers}) > 2


@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt2", "opt", "qwen3_moe", "gemma3"])
@torch.no_grad()
def test_the_cache_changes_no_answer(kind):
    model, _ = architectures.saved(kind)
    assert chosen_for(model) is sampling.sample_with_cache
    assert_as_without_cache(sampling.sample_with_cache, model)


@torch.no_grad()
def test_a_model_with_a_recurrent_state_is_sampled_rightly():
    torch.manual_seed(0)
    config = transformers.MambaConfig(vocab_size=30, hidden_size=16, num_hidden_layers=1, state_size=4)
    model = transformers.MambaForCausalLM(config).eval()
    assert_as_without_cache(chosen_for(model), model)


@pytest.mark.parametrize("fault", ["sees its padding", "raises"])
@torch.no_grad()
def test_a_model_that_fails_the_trial_goes_through_generate_without_its_penalties(fault):
    def spoil(_module, arguments, keywords):
        mask = keywords.get("attention_mask")
        if fault == "raises" and mask is not None and not mask.all():
            raise ValueError("no padding here")
        return arguments, {**keywords, "attention_mask": None}

    model, _ = architectures.saved()
    model.generation_config.repetition_penalty = 5.0
    model.register_forward_pre_hook(spoil, with_kwargs=True)
    assert chosen_for(model) is sampling.sample_with_generate
    assert_as_without_cache(sampling.sample_with_generate, model)


@torch.no_grad()
def test_a_prompt_is_read_once_and_a_finished_answer_costs_nothing():
    model, _ = architectures.saved()
    shapes = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: shapes.append(tuple(inputs[0].shape)))
    lengths = [len(answer.tokens) for answer in sampling.sample_with_cache(model, request())]
    assert shapes == [(3, 7), *((sum(length > done for length in lengths), 1) for done in range(1, max(lengths)))]


@torch.no_grad()
def test_no_token_beyond_the_vocabulary_is_drawn():
    model, _ = architectures.saved()
    for sampler in (sampling.sample_with_cache, sampling.sample_with_generate):
        answers = sampler(model, dataclasses.replace(request(max_new_tokens=8), vocabulary_size=6))
        assert max(token for answer in answers for token in answer.tokens) == 5
