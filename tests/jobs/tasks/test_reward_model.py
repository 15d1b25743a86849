"""experiment=reward against TRL and plain transformers, and its export as a reward."""

import json
from pathlib import Path

import chat_models
import hub_models
import one_step
import pytest
import rewarded
import torch
import transformers
from harness import metrics, summary
from inprocess import here
from one_step import assert_same_gradient, weights_of

from trainer.errors import UserError

REWARD = ("experiment=reward", "model.name=base", "data.train=t.jsonl", "train.precision=fp32", "optimizer.lr=0.02")
TEXTS = [{"prompt": f"{n} is", "chosen": " so" * n, "rejected": " not"} for n in range(1, 9)]
given = []


@pytest.mark.parametrize(
    ("rows", "more"),
    [(chat_models.pairs(8), ()), ([{**row, "margin": n / 4} for n, row in enumerate(TEXTS)], ("data.packing=false",))],
)
def test_the_gradient_is_trls(rows, more):
    import trl

    model = rewarded.write_reward_model("base")
    start = weights_of(model)
    chat_models.write("t.jsonl", rows)
    found = one_step.ours("experiment=reward", "task.centering=0.1", *more)
    own = transformers.AutoTokenizer.from_pretrained("base")
    settings = one_step.trls_settings(trl.RewardConfig, 8, center_rewards_coefficient=0.1)
    peer = trl.RewardTrainer(model, settings, train_dataset=one_step.dataset(rows), processing_class=own)
    assert_same_gradient(found, one_step.trls(peer), start)


@torch.no_grad()
def plain_scores(folder, texts):
    own = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    if isinstance(texts[0], str):
        batch = own([text + (own.eos_token or "") for text in texts], padding=True, return_tensors="pt")
    else:
        batch = own.apply_chat_template(texts, padding=True, return_tensors="pt")
    return model(**batch).logits[:, 0].tolist()


def noting(prompts, completions, **_):
    given.extend(prompt + completion for prompt, completion in zip(prompts, completions, strict=True))
    return [None] * len(prompts)


@pytest.mark.parametrize(("rows", "more"), [(chat_models.pairs(16), ("model.lora_rank=2",)), (TEXTS, ())])
def test_a_language_model_becomes_a_reward_that_scores_as_in_plain_transformers(rows, more):
    rewarded.talkative()
    chat_models.write("t.jsonl", rows)
    here(*REWARD, *more, "data.val=t.jsonl", "train.batch_size=4", "train.epochs=3", "run.dir=ranker")
    assert summary("ranker")["val"]["accuracy"] == 1
    here("run.dir=ranker", "command=export", "output=judge/")
    here("run.dir=ranker", "command=predict", "input=t.jsonl", "output=p.jsonl")
    predicted = list(map(json.loads, Path("p.jsonl").read_text().splitlines()))
    for side in ("chosen", "rejected"):
        expected = plain_scores("judge", [row["prompt"] + row[side] for row in rows])
        assert [row[f"reward_{side}"] for row in predicted] == pytest.approx(expected, abs=1e-4)

    given.clear()
    grpo = ("experiment=grpo", *one_step.FILES, "task.generations=2", "task.max_new_tokens=5")
    here(*grpo, f"task.rewards=[judge,{__name__}.noting]", "run.dir=a")
    expected = plain_scores("judge", given)
    assert metrics("a")[0]["train/reward_judge"] == pytest.approx(sum(expected) / len(expected), abs=1e-5)
    with pytest.raises(UserError, match=r"is a run.*command=export"):
        here(*grpo, "task.rewards=[ranker]", "run.dir=b")


def test_an_encoder_is_a_reward_model_too():
    hub_models.bert("base")
    texts = [text for text, _ in hub_models.rows(8)]
    chat_models.write("t.jsonl", [{"prompt": f"{text} ", "chosen": texts[0], "rejected": texts[1]} for text in texts])
    here(*REWARD, "data.val_fraction=0", "run.dir=a")
    here("run.dir=a", "command=export", "output=judge/")
    Path("texts.txt").write_text("\n".join(texts))
    here("run.dir=a", "command=predict", "input=texts.txt", "output=p.jsonl")
    found = [json.loads(line)["reward"] for line in Path("p.jsonl").read_text().splitlines()]
    assert found == pytest.approx(plain_scores("judge", texts), abs=1e-4)


def test_a_margin_that_is_no_number_is_refused():
    chat_models.saved()
    chat_models.write("t.jsonl", [{**TEXTS[0], "margin": "large"}])
    with pytest.raises(UserError, match="row 1: its margin is 'large'"):
        here(*REWARD, "run.dir=a")
