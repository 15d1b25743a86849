"""experiment=dpo against TRL, and runs that start from another run or from adapters."""

import copy
import math
import re
import shutil
from dataclasses import replace

import chat_models
import one_step
import pytest
import torch
import transformers
from harness import checkpoint, metrics, summary
from inprocess import here
from torch.nn import functional

import trainer
from trainer.errors import UserError
from trainer.tasks.preference import PairLoss, PreferenceTask

DPO = ("experiment=dpo", "data.train=t.jsonl", "data.val=t.jsonl", "train.precision=fp32", "predict.tokens=2")
FAST = ("optimizer.lr=0.01", "schedule=constant", "train.batch_size=4")
TEXTS = [{"prompt": f"{n} is", "chosen": " so" * n, "rejected": " not"} for n in range(1, 9)]


def trls_scores(model, reference, own, rows):
    import datasets
    import trl

    own.pad_token, data = "<unk>", datasets.Dataset.from_list(rows)
    settings = trl.DPOConfig("trl", use_cpu=True, bf16=False, report_to=[], per_device_eval_batch_size=len(rows))
    return trl.DPOTrainer(
        model, reference, settings, train_dataset=data, eval_dataset=data, processing_class=own
    ).evaluate()


@pytest.mark.parametrize(
    ("rows", "more"), [(chat_models.pairs(8), ()), (TEXTS, ("model.lora_rank=2", "model.lora_dropout=0.5"))]
)
def test_the_loss_begins_at_ln_2_and_is_trls_after_training(rows, more):
    base, own = chat_models.saved(attention_dropout=0.5)
    chat_models.write("t.jsonl", rows)
    here(*DPO, *FAST, *more, "model.name=base", "run.dir=a")
    first = metrics("a")[0]
    assert first["train/loss"] == pytest.approx(math.log(2), abs=1e-6) and first["train/margin"] == 0
    here("run.dir=a", "command=export", "output=out/")
    theirs = trls_scores(transformers.AutoModelForCausalLM.from_pretrained("out"), base, own, rows)
    names = {
        "loss": "loss",
        "margin": "rewards/margins",
        "accuracy": "rewards/accuracies",
        "reward_chosen": "rewards/chosen",
    }
    ours = summary("a")["val"]
    assert ours["loss"] < 0.68
    assert {name: ours[name] for name in names} == pytest.approx(
        {n: theirs[f"eval_{t}"] for n, t in names.items()}, abs=1e-5
    )
    saved = checkpoint("a")
    assert saved["task"] is None and ("frozen" in saved) == (not more)


@pytest.mark.parametrize("start", [(), ("weights=start/model.safetensors",)])
def test_a_run_keeps_its_reference_and_refuses_another(start):
    chat_models.saved()
    chat_models.write("t.jsonl", chat_models.pairs(8))
    shutil.copytree("base", "start")
    here(*DPO, *FAST, *start, "model.name=base", "run.dir=whole")
    here(*DPO, *FAST, *start, "model.name=base", "train.max_steps=1", "run.dir=a")
    chat_models.saved(initializer_range=0.1)
    shutil.move("base", "other")
    if not start:
        with pytest.raises(UserError, match="frozen reference has other weights"):
            here("run.dir=a", "train.max_steps=null", "model.name=other")
    shutil.rmtree("start")
    here("run.dir=a", "train.max_steps=null")
    assert summary("a")["val"] == summary("whole")["val"]


class MeanLogProbability(PreferenceTask):
    needs = replace(PreferenceTask.needs, reference=False)

    def loss(self, pairs):
        chosen, rejected = (pairs.log_probabilities() / pairs.lengths()).unbind(1)
        return PairLoss(-functional.logsigmoid(chosen - rejected), chosen, rejected)


def test_another_loss_is_one_method_and_may_go_without_a_reference():
    model, own = chat_models.saved()
    chat_models.write("t.jsonl", [{"prompt": "it is", "chosen": " so so", "rejected": " no"}])
    here(*DPO, "model.name=base", "task=custom", f"task._target_={__name__}.MeanLogProbability", "run.dir=a")
    rewards = []
    for text in ("it is so so", "it is no"):
        tokens = torch.tensor([[*own(text)["input_ids"], own.eos_token_id]])
        labels = tokens.clone()
        labels[:, : len(own("it is")["input_ids"])] = -100
        rewards.append(-model(tokens, labels=labels).loss)
    first = metrics("a")[0]
    assert first["train/reward_chosen"] == pytest.approx(rewards[0].item(), abs=1e-5)
    assert first["train/loss"] == pytest.approx(-functional.logsigmoid(rewards[0] - rewards[1]).item(), abs=1e-5)
    assert "frozen" not in checkpoint("a")


def test_the_routers_loss_is_added():
    model, own = chat_models.saved("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    chat_models.write("t.jsonl", [{"prompt": "it is", "chosen": " so", "rejected": " no"}])
    here(*DPO, "model.name=base", "run.dir=a")
    tokens = torch.tensor([[*own(text)["input_ids"], own.eos_token_id] for text in ("it is so", "it is no")])
    assert metrics("a")[0]["train/loss"] == pytest.approx(math.log(2) + 0.5 * model(tokens).aux_loss.item(), abs=1e-5)


@pytest.mark.parametrize("start", ["sft", "adapters"])
def test_a_run_starts_from_a_run_or_from_adapters_and_outlives_them(start):
    chat_models.saved(own=chat_models.tokenizer(None, ()))
    chat_models.write("chats.jsonl", chat_models.chats(8))
    chat_models.write("t.jsonl", chat_models.pairs(8))
    here(
        "experiment=sft",
        *DPO[3:],
        *FAST,
        "model.name=base",
        "data.train=chats.jsonl",
        "model.lora_rank=2",
        "run.dir=sft",
    )
    here("run.dir=sft", "command=export", "export.adapters=alone", "output=adapters/")
    tokens = torch.tensor([[259, 40, 50, 260]])
    expected = trainer.load_model("sft")(tokens).logits
    here(*DPO, f"model.name={start}", "command=preview")
    here(*DPO, *FAST, f"model.name={start}", "model.lora_rank=2", "train.max_steps=1", "run.dir=a")
    for folder in ("sft", "adapters", "base"):
        shutil.rmtree(folder)
    here("run.dir=a", "train.max_steps=2")
    with (model := trainer.load_model("a")).disable_adapter():
        torch.testing.assert_close(model(tokens).logits, expected, atol=1e-4, rtol=0)
    assert summary("a")["val"]["loss"] < math.log(2)


def test_the_estimate_counts_the_reference_under_any_name_of_the_task(capsys):
    chat_models.saved(hidden_size=1024, intermediate_size=2048)
    tables = []
    for words in ((), ("task=custom", "task._target_=trainer.tasks.dpo.DPO"), ("task=causal_lm",)):
        here("experiment=dpo", "model.name=base", "command=estimate", "estimate.gpu_gb=80", *words)
        tables.append(re.search(r"ddp +(\S+)", capsys.readouterr().out)[1])
    assert tables[0] == tables[1] != tables[2]


def trls_step(name, model, own, rows):
    import trl
    from trl.experimental import cpo

    own.pad_token, data = "<unk>", one_step.dataset(rows)
    if name == "simpo":
        own.bos_token = None  # or it would put one first, which the tokenizer does not
        settings = one_step.trls_settings(cpo.CPOConfig, 8, loss_type=name, cpo_alpha=0, beta=2, simpo_gamma=1)
        return one_step.trls(cpo.CPOTrainer(model, settings, train_dataset=data, processing_class=own))
    settings = one_step.trls_settings(trl.DPOConfig, 8, loss_type=[{"dpo": "sigmoid"}.get(name, name)])
    return one_step.trls(
        trl.DPOTrainer(model, copy.deepcopy(model), settings, train_dataset=data, processing_class=own)
    )


@pytest.mark.parametrize("name", ["dpo", "ipo", "simpo"])
def test_the_gradient_is_trls(name):
    """ORPO's is the paper's, as its row of the promises shows. TRL's own also scores the prompt."""
    model, own = chat_models.saved()
    start = one_step.weights_of(model)
    chat_models.write("t.jsonl", TEXTS)
    found = one_step.ours("experiment=dpo", f"task.loss={name}")
    one_step.assert_same_gradient(found, trls_step(name, model, own, TEXTS), start)
    assert ("frozen" in checkpoint("a")) == (name != "simpo")


def hinge(pairs):
    chosen, rejected = pairs.log_ratios().unbind(1)
    return torch.relu(1 - 0.1 * (chosen - rejected))


def test_a_loss_over_pairs_is_one_function():
    model, own = chat_models.saved()
    start = one_step.weights_of(model)
    chat_models.write("t.jsonl", TEXTS)
    found = one_step.ours("experiment=dpo", f"task.loss={__name__}.hinge")
    one_step.assert_same_gradient(found, trls_step("hinge", model, own, TEXTS), start)


def test_orpo_has_its_authors_rate_and_each_loss_refuses_what_it_would_not_use():
    chat_models.saved()
    chat_models.write("t.jsonl", TEXTS)
    here(*DPO, "model.name=base", "task.loss=orpo", "run.dir=a")
    assert checkpoint("a")["config"]["optimizer"]["lr"] == 8e-6
    refusals = {
        "task.loss=kto": "dpo, ipo, simpo, orpo, or a function",
        "task.gamma=1": "null unless task.loss is simpo",
        "task.reference=false": "task.loss=dpo needs its reference",
        f"task.loss={__name__}.hinge task.beta=1": "null for a loss of your own",
        f"task.loss={__name__}.hinge task.reference=false": "this task has no reference",
    }
    for words, message in refusals.items():
        with pytest.raises(UserError, match=message):
            here(*DPO, "model.name=base", *words.split(), "run.dir=b")
        shutil.rmtree("b", ignore_errors=True)
