"""experiment=grpo against TRL, what reward functions are given, and what happens when they fail."""

import asyncio
import contextlib
import copy
import json
import random
import signal
import statistics
from pathlib import Path

import chat_models
import one_step
import pytest
import rewarded
import torch
import transformers
from harness import assert_same_weights, board_steps, checkpoint, line_of, metrics, summary
from inprocess import here
from one_step import assert_same_gradient, weights_of
from torch.nn import functional

import trainer
from trainer.errors import JobError, UserError
from trainer.tasks.language.rewards import exact_match

SMALL = ("experiment=grpo", "task.generations=4", "task.max_new_tokens=5")
GRPO = (*SMALL, *one_step.FILES, "train.batch_size=3", "optimizer.lr=0.01")
FIXED = (*SMALL, "task.sampler=rewarded.fixed_answers")
CHECKSUM = "task.rewards=[rewarded.checksum]"
given = []


def written(rows=9, **changes):
    chat_models.write("t.jsonl", rewarded.prompts(rows))
    return rewarded.talkative(**changes)


def noting(**arguments):
    given.append(copy.deepcopy({**arguments, "log_metric": None, "log_extra": None}))
    arguments["log_metric"]("checks/parsed", 0.25)
    arguments["log_extra"]("verdict", ["fine"] * len(arguments["prompts"]))
    return rewarded.checksum(**arguments)


@pytest.fixture(autouse=True)
def nothing_given():
    given.clear()


def trls_step(model, own, rewards, reference=None, **settings):
    import trl

    def rollout(prompts, _trainer):
        asked = [own.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"] for prompt in prompts]
        answers = [rewarded.answer_to(prompt, place % 4) for place, prompt in enumerate(asked)]
        return {"prompt_ids": asked, "completion_ids": answers, "logprobs": None}

    own.pad_token = "<unk>"
    settings = one_step.trls_settings(trl.GRPOConfig, 36, num_generations=4, max_completion_length=5, **settings)
    data = one_step.dataset(rewarded.prompts(9))
    peer = trl.GRPOTrainer(model, rewards, settings, data, processing_class=own, rollout_func=rollout)
    if reference:
        peer.ref_model.load_state_dict(reference)
    return one_step.trls(peer)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ((), {}),
        (("task.temperature=0.7", "train.micro_batch_tokens=60"), {"temperature": 0.7}),
        (("task.loss=dr_grpo", "data.packing=false"), {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    ],
)
def test_the_gradient_is_trls(ours, theirs):
    model, own = written()
    start = weights_of(model)
    found = one_step.ours(*FIXED, "task.rewards=[rewarded.by_topic]", *ours)
    assert_same_gradient(found, trls_step(model, own, [rewarded.by_topic], **theirs), start)
    assert metrics("a")[0]["train/no_signal"] >= 1 / 3


def test_the_gradient_with_a_reference_and_weighted_rewards_is_trls():
    """The divergence has no gradient at the start, so the second step is compared."""
    model, own = written()
    reference = weights_of(model)
    rewards = ("task.rewards=[rewarded.by_topic,rewarded.checksum]", "task.reward_weights=[0.5,3]", "task.beta=0.3")
    start = one_step.ours(*FIXED, *rewards, "train.epochs=2")
    here("run.dir=a", "train.max_steps=2")
    model.load_state_dict(start)
    functions = [rewarded.by_topic, rewarded.checksum]
    expected = trls_step(model, own, functions, reference, beta=0.3, reward_weights=[0.5, 3])
    assert_same_gradient(checkpoint("a")["model"], expected, start)
    assert metrics("a")[0]["train/kl"] == 0 < metrics("a")[1]["train/kl"]


def by_answer(tokens):
    """The first GRPO's mean within each answer."""
    return -tokens.advantages * tokens.log_probabilities / tokens.lengths()


def test_a_loss_of_the_users_is_one_function():
    model, own = written(2)
    start = weights_of(model)
    found = one_step.ours(*FIXED, CHECKSUM, f"task.loss={__name__}.by_answer")
    count = 0
    for row in rewarded.prompts(2):
        prompt = own.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
        answers = [rewarded.answer_to(prompt, number) for number in range(4)]
        rewards = torch.tensor(rewarded.checksum(answers))
        for answer, advantage in zip(answers, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
            logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
            (advantage * functional.cross_entropy(logits, torch.tensor(answer))).backward()
            count += len(answer)
    expected = {name: start[name] - parameter.grad / count for name, parameter in model.named_parameters()}
    assert_same_gradient(found, expected, start)


def count_of_first_digit(completions, a, **_):
    return [completion.split().count(str(digit)) / 4 for completion, digit in zip(completions, a, strict=True)]


def test_a_random_model_learns_to_repeat_a_digit_as_fast_as_in_trl():
    """TRL's mean reward over steps 91 to 100 is 0.74 and 0.78 for two seeds."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(["<pad>", "<end>", *"=0123456789"])}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=13, eos_token_id=1, **sizes))
    model.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<end>")
    rows = [{"prompt": f"{a} {b} =", "a": a} for a in range(10) for b in range(10)]
    words = ["experiment=grpo", "task.max_new_tokens=4", "train.batch_size=8", "optimizer.lr=1e-3", "train.steps=100"]
    words += ["devices=cpu", "train.precision=fp32", "train.steps_per_epoch=50", "predict.tokens=4"]
    run = trainer.fit(model, rows, rewards=[count_of_first_digit], overrides=words)
    logged = metrics(run.dir)
    assert statistics.mean(row["train/reward"] for row in logged[:10]) < 0.15
    assert logged[-1]["step"] == 100 and logged[-1]["train/reward"] > 0.7
    assert max(row["train/sampler_gap"] for row in logged) < 1e-5
    assert run.summary["best"]["of"] == "highest val/reward"
    # The run has kept its reward function.
    assert trainer.evaluate(run.dir, rows[:5], overrides=["devices=cpu"])["val"]["reward"] > 0.7


def test_a_function_gets_whole_groups_in_trls_form_and_all_is_logged():
    _, own = written(3)
    here(*GRPO, f"task.rewards=[{__name__}.noting,rewarded.by_topic]", "run.dir=a")
    rows = {row["prompt"][0]["content"]: row for row in rewarded.prompts(3)}
    assert len(given) == 3
    for call in given:
        row = rows.pop(call["prompts"][0][0]["content"])
        assert call["prompts"] == [row["prompt"]] * 4 and call["Topic"] == [row["Topic"]] * 4 and "prompt" not in call
        texts = own.batch_decode(call["completion_ids"], skip_special_tokens=True)
        assert call["completions"] == [[{"role": "assistant", "content": text}] for text in texts]
        assert (call["trainer_state"].global_step, call["trainer_state"].max_steps) == (0, 1)
    answers = [tokens for call in given for tokens in call["completion_ids"]]
    of_topic = [reward for call in given for reward in rewarded.by_topic(**call)]
    expected = {
        "reward": statistics.mean(rewarded.checksum(answers)) + sum(filter(None, of_topic)) / 12,
        "reward_noting": statistics.mean(rewarded.checksum(answers)),
        "reward_by_topic": statistics.mean(reward for reward in of_topic if reward is not None),
        "answer_tokens": statistics.mean(map(len, answers)),
        "cut_off": statistics.mean(70 <= tokens[-1] != rewarded.END for tokens in answers),
        "logged_checks_parsed": 0.25,
    }
    assert {name: metrics("a")[0][f"train/{name}"] for name in expected} == pytest.approx(expected)
    assert 0 < expected["cut_off"] < 1 and board_steps("a", "train/answers/text_summary") == [1]


@pytest.mark.parametrize(
    ("file", "text", "keys", "prompt", "expected"),
    [
        ("t.jsonl", '{"prompt": "1 + 1 =", "solution": 2}', (), "1 + 1 =", "2"),
        ("t.jsonl", '{"prompt": "1 + 1?", "label": false}', ("data.input=prompt",), chat_models.says("1 + 1?"), None),
        ("t.csv", "Question;Answer\n1 + 1?;2\n", (), chat_models.says("1 + 1?"), "2"),
        ("t.csv", "problem,y\n1 + 1?,2\n", ("data.input=problem", "data.target=y"), chat_models.says("1 + 1?"), "2"),
        ("t.jsonl", json.dumps({"messages": chat_models.says(*"abcd")}), (), chat_models.says(*"abc"), "d"),
        ("t.csv", f'prompt,answer\n"{chat_models.says("a")}",b\n', (), chat_models.says("a"), "b"),
        ("t.jsonl", '{"prompt": "a", "answer": ["o", 5.0]}', (), "a", ["o", "5"]),
        ("t.jsonl", '{"prompt": "a", "reward_model": {"style": "rule", "ground_truth": "72"}}', (), "a", "72"),
        ("t.jsonl", '{"prompt": "a", "system": null, "context": "b"}', (), chat_models.says("a"), None),
    ],
)
def test_the_layouts_of_prompts(file, text, keys, prompt, expected):
    rewarded.talkative()
    Path(file).write_text(text)
    here(*GRPO, f"data.train={file}", f"task.rewards={__name__}.noting", *keys, "run.dir=a")
    assert (given[0]["prompts"][0], given[0]["expected"][0]) == (prompt, expected)
    assert isinstance(given[0]["completions"][0], type(prompt))


def test_exact_match():
    completions = [" 5\n", "5.", chat_models.says("", "oh"), "5"]
    assert exact_match(completions, ["5 ", "5", ["o", "oh"], None]) == [1, 0, 1, None]


def consuming(prompts, completions, tests):
    for prompt, completion in zip(prompts, completions, strict=True):
        prompt += completion
    return [len(prompt) + cases.pop() for prompt, cases in zip(prompts, tests, strict=True)]


def test_a_function_may_change_what_it_is_given_for_one_answer():
    rewarded.talkative()
    chat_models.write("t.jsonl", [{"question": "a", "tests": [10, 20]}])
    here(*GRPO, f"task.rewards=[{__name__}.consuming,{__name__}.consuming]", "run.dir=a")
    assert (metrics("a")[0]["train/reward"], metrics("a")[0]["train/no_signal"]) == (44, 1)


def drawing(completions):
    return [random.random() + torch.rand(()).item() for _ in completions]


async def drawing_between_waits(completions):
    rewards = []
    for _ in completions:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(asyncio.sleep(10), 0.001)
        rewards.append(random.random() + torch.rand(()).item())
    return rewards


def test_an_async_function_draws_from_its_groups_own_generators():
    written(3)
    for name in ("drawing", "drawing_between_waits"):
        here(*GRPO, f"task.rewards=[{__name__}.{name}]", f"run.dir={name}")
    assert_same_weights("drawing", "drawing_between_waits")


async def cancelled(completion_ids, trainer_state):
    if trainer_state.global_step == 2:
        raise asyncio.CancelledError
    return rewarded.checksum(completion_ids)


def test_an_async_function_that_is_cancelled_loses_no_step():
    written(12)
    with pytest.raises(JobError, match=r"the reward cancelled failed on .*CancelledError"):
        here(*GRPO, f"task.rewards=[{__name__}.cancelled]", "run.dir=a")
    assert checkpoint("a")["step"] == 2


def test_best_is_scored_anew_when_a_reward_has_been_mended():
    def fit(scale, *more):
        def correct(completion_ids):
            return [scale * reward for reward in rewarded.checksum(completion_ids)]

        model = transformers.AutoModelForCausalLM.from_pretrained("base")
        model.tokenizer = transformers.AutoTokenizer.from_pretrained("base")
        words = [*SMALL, "train.batch_size=3", "train.validate_every_steps=1", "predict.tokens=1", "devices=cpu"]
        rows = rewarded.prompts(9)
        return trainer.fit(model, rows[:6], rows[6:], rewards=[correct], overrides=[*words, *more, "run.dir=a"]).summary

    rewarded.talkative()
    assert fit(100, "train.max_steps=1")["best"]["value"] > 1
    assert fit(1, "train.max_steps=null")["best"]["value"] < 1


class Waiting:
    """It returns only once it has been called for all three prompts of the step."""

    def __init__(self):
        self.calls = 0

    async def __call__(self, completion_ids, topic):
        self.calls += 1
        for _ in range(100):
            if self.calls % 3 == 0:
                return rewarded.checksum(completion_ids)
            await asyncio.sleep(0.01)
        raise TimeoutError


@pytest.mark.parametrize("in_a_notebook", [False, True])
def test_an_async_function_serves_all_groups_at_once(in_a_notebook):
    async def cell():
        train()

    def train():
        here(*GRPO, f"task.rewards=[{{_target_:{__name__}.Waiting}}]", "run.dir=a")

    written(6)
    asyncio.run(cell()) if in_a_notebook else train()
    here(*GRPO, CHECKSUM, "run.dir=plain")
    assert_same_weights("a", "plain")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("raise", f"raised KeyError: 'boxed' at {line_of('raising reward', 'rewarded')}"),
        ("nan", "returned 'nan' for the answer"),
        ("text", "returned '1' for the answer"),
        ("short", "returned 1 rewards for 4 answers"),
        ("one", "must return a list"),
    ],
)
def test_a_failing_reward_is_named_and_no_step_is_lost(fault, words):
    written(12)
    Path("fault").write_text(fault)
    with pytest.raises(JobError, match=r"the reward faulty failed on t\.jsonl, row \d+") as raised:
        here(*GRPO, "task.rewards=[rewarded.faulty]", "run.dir=a")
    assert words in str(raised.value) and checkpoint("a")["step"] == 2
    if fault == "raise":
        here("run.dir=a")
        here(*GRPO, CHECKSUM, "run.dir=whole")
        assert_same_weights("a", "whole")


def test_a_reward_that_fails_in_a_later_validation_loses_no_step():
    written(12)
    Path("fault").write_text("raise")
    with pytest.raises(JobError, match="the reward faulty failed"):
        words = ("data.val_fraction=0.25", "train.validate_every_steps=1", "task.rewards=[rewarded.faulty]")
        here(*GRPO, *words, "run.dir=a")
    assert (checkpoint("a")["step"], checkpoint("a")["progress"]["scored_step"]) == (2, 1)


class SignalWhileSampling:
    """A scheduler's signal comes with the second token of the third step."""

    def on_start(self, run):
        self.run, self.calls = run, 0
        run.model.get_input_embeddings().register_forward_hook(self.count)

    def count(self, *_):
        self.calls += self.run.step == 2
        Path("calls").write_text(str(self.calls))
        if self.calls == 2:
            signal.raise_signal(signal.SIGUSR1)


def test_a_stop_does_not_wait_for_the_answers():
    written(12)
    here(*GRPO, CHECKSUM, f"+hooks.stop._target_={__name__}.SignalWhileSampling", "run.dir=a")
    assert (summary("a")["status"], checkpoint("a")["step"], Path("calls").read_text()) == ("interrupted", 2, "2")
    here("run.dir=a", "~hooks.stop")
    here(*GRPO, CHECKSUM, "run.dir=whole")
    assert_same_weights("a", "whole")


def constant(completions, **_):
    return [0.1] * len(completions)


def test_a_run_with_no_signal_says_so_and_changes_nothing(capsys):
    model, _ = written(15)
    here(*GRPO, f"task.rewards=[{__name__}.constant]", "run.dir=a")
    assert "all answers to each prompt got the same reward" in capsys.readouterr().err
    assert metrics("a")[-1]["train/no_signal"] == 1 and not summary("a")["skipped_steps"]
    torch.testing.assert_close(checkpoint("a")["model"], weights_of(model), rtol=0, atol=0)


def cramped(model, request):
    from trainer.tasks.language.sampling import sample_with_cache

    if len(request.prompts) > 3:
        raise torch.OutOfMemoryError("CUDA out of memory")
    return sample_with_cache(model, request)


def test_the_answers_do_not_depend_on_how_they_are_batched(monkeypatch):
    written(3)
    for name, more in (("usual", ()), ("cramped", (f"task.sampler={__name__}.cramped",)), ("other", ("seed=1",))):
        monkeypatch.setenv("ANSWERS", name)
        here(*GRPO, "task.rewards=[rewarded.recorded]", *more, f"run.dir={name}")
    assert rewarded.answers_in("usual") == rewarded.answers_in("cramped") != rewarded.answers_in("other")


def test_an_answer_ends_where_the_models_positions_do():
    model, _ = chat_models.saved("gpt2")
    model.generation_config.eos_token_id = None
    chat_models.write("t.jsonl", [{"prompt": "a" * length} for length in (3, 253, 254)])
    here(*GRPO, f"task.rewards=[{__name__}.noting]", "run.dir=a")
    assert {len(call["prompts"][0]): max(map(len, call["completion_ids"])) for call in given} == {3: 5, 253: 3, 254: 2}


def prompt_stream():
    yield from rewarded.prompts(6)


def test_the_prompts_may_be_a_stream():
    rewarded.talkative()
    stream = ("data.train=null", f"+data.train._target_={__name__}.prompt_stream", "train.steps_per_epoch=2")
    here(*GRPO, *stream, f"task.rewards=[{__name__}.noting]", "run.dir=a")
    assert sorted(call["Topic"][0] for call in given) == [0, 0, 1, 1, 2, 2]


def needs_a_column(completions, solution):
    return [0.0] * len(completions)


def unstoppable(model, request):
    return [[rewarded.END, 100]] * len(request.prompts)


def a_mean(tokens):
    return -tokens.log_probabilities.mean()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((), "task.rewards has no value"),
        (("task.rewards=[correct]",), "task.rewards=correct is not valid"),
        (("task.rewards=[nowhere.correct]",), "cannot import task.rewards=nowhere.correct"),
        (("task.rewards=[exact_match]",), "exact_match needs the expected answer"),
        ((f"task.rewards=[{__name__}.needs_a_column]",), "takes the argument solution.*columns prompt, Topic"),
        (("task.rewards=[base]",), "gives no scores"),
        ((CHECKSUM, "task.reward_weights=[1,2]"), "a number for each of the 1"),
        ((CHECKSUM, "task.generations=1"), "task.generations=1 is not valid"),
        ((CHECKSUM, "task.temperature=0"), "task.temperature=0 is not valid"),
        ((CHECKSUM, "task.loss=grpo"), "dapo, dr_grpo, or a function"),
        ((CHECKSUM, f"task.loss={__name__}.a_mean"), "a loss for each token"),
        ((CHECKSUM, "data.input=[prompt,topic]"), "its prompt has messages, so its topic cannot be added"),
        ((CHECKSUM, f"task.sampler={__name__}.unstoppable"), "goes on after a stop token"),
        ((CHECKSUM, "data.train=answered.jsonl"), "row 1: its prompt ends with an answer"),
    ],
)
def test_mistakes_are_named(words, message):
    written(3)
    chat_models.write("answered.jsonl", [{"prompt": chat_models.says("a", "b")}])
    with pytest.raises(UserError, match=message):
        here(*GRPO, *words, "run.dir=a")


def test_a_run_is_used_without_its_rewards(capsys):
    written(3)
    Path("mine.py").write_text("from rewarded import checksum")
    here(*GRPO, "task.rewards=[mine.checksum]", "model.lora_rank=2", "run.dir=a")
    here("run.dir=a", "command=preview", "task.rewards=[gone.checksum]")
    assert "<|im_start|>assistant\n" in capsys.readouterr().out
    here("run.dir=a", "command=predict", "input=t.jsonl", "output=p.jsonl", "task.rewards=[gone.checksum]")
    here("run.dir=a", "command=export", "output=out/", "task.rewards=[gone.checksum]")
    assert len(Path("p.jsonl").read_text().splitlines()) == 3 and Path("out/model.safetensors").exists()


def test_the_doctor_takes_a_step(capsys):
    written(3)
    here(*GRPO, CHECKSUM, "command=doctor")
    assert "PASS  one step" in capsys.readouterr().out
