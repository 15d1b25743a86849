"""What all chat jobs share: validation by generated answers, token accuracy, own losses, and sampled predictions."""

import json
from pathlib import Path

import chat_models
import hub_models
import one_step
import pytest
import rewarded
import torch
from harness import metrics, summary
from inprocess import here
from one_step import assert_same_gradient, weights_of
from torch.nn import functional

import trainer
from trainer.errors import UserError
from trainer.tasks.causal_lm import CausalLM
from trainer.tasks.language import log_probabilities

SFT = ("experiment=sft", "model.name=base", "data.train=t.jsonl", "train.precision=fp32")


def predicted(*words):
    here("command=predict", "output=p.jsonl", *words)
    outputs = [json.loads(line)["output"] for line in Path("p.jsonl").read_text().splitlines()]
    Path("p.jsonl").unlink()
    return outputs


def test_exact_match_scores_what_predict_answers_and_chooses_the_best():
    chat_models.saved()
    rows = [{"question": f"{n} is", "answer": "ab"[n % 4 == 0]} for n in range(40)]
    chat_models.write("t.jsonl", rows[:32]), chat_models.write("v.jsonl", rows[32:])
    words = ("data.val=v.jsonl", "task.rewards=[exact_match]", "train.monitor=val/reward", "predict.tokens=4")
    here(*SFT, *words, "optimizer.lr=0.05", "train.batch_size=8", "train.epochs=4", "run.dir=a")
    answers = predicted("run.dir=a", "input=v.jsonl")
    right = sum(answer == row["answer"] for answer, row in zip(answers, rows[32:], strict=True))
    assert 0 < right < 8
    assert summary("a")["best"] | {"step": 0} == {"of": "highest val/reward", "value": right / 8, "step": 0}


def test_rewards_can_be_added_to_a_finished_run_and_need_prompts():
    rewarded.talkative()
    chat_models.write("t.jsonl", chat_models.pairs(8))
    one_step.ours("experiment=dpo", "data.val_fraction=0.25")
    scores = trainer.evaluate("a", rewards=[lambda expected: [2] * len(expected)])["val"]
    assert scores["reward_lambda"] == 2 and scores["loss"] == summary("a")["val"]["loss"]
    with pytest.raises(UserError, match="scores validations, and this run has none"):
        one_step.ours("experiment=dpo", "task.rewards=[exact_match]", folder="b")
    chat_models.write("t.jsonl", [{"text": f"only {n}"} for n in range(8)])
    with pytest.raises(UserError, match="the data has only whole texts"):
        here(*SFT, "task.rewards=[exact_match]", "data.val_fraction=0.25", "run.dir=b")


class Halved(CausalLM):
    def __call__(self, model, batch, state):
        outcome = super().__call__(model, batch, state)
        return outcome._replace(loss=outcome.loss / 2)


def test_a_subclass_of_the_users_is_validated_by_its_answers_too():
    rewarded.talkative()
    chat_models.write("t.jsonl", chat_models.chats(8))
    task = (f"task._target_={__name__}.Halved", "task.rewards=[rewarded.checksum]")
    one_step.ours("experiment=sft", *task, "data.val_fraction=0.25")
    assert 0 < summary("a")["val"]["reward"] < 1


@pytest.mark.parametrize("head", ["whole", "in parts", "none"])
def test_token_accuracy(head, monkeypatch):
    if head == "in parts":
        for name, value in (("BLOCK_ENTRIES", 1), ("LEAST_WIDTH", 64)):
            monkeypatch.setattr(log_probabilities, name, value)
    if head == "none":
        monkeypatch.setattr("trainer.tasks.language.head._fitted", lambda *_: None)
    _, own = chat_models.saved()
    chats = chat_models.chats(16)
    chat_models.write("t.jsonl", chats)
    here(*SFT, "data.val=t.jsonl", "optimizer.lr=0.05", "train.epochs=6", "predict.tokens=1", "run.dir=a")
    model, right = trainer.load_model("a", "last"), []
    for tokens, labels in (map(torch.tensor, chat_models.by_hand(own, chat)) for chat in chats):
        right += (model(tokens[None]).logits[0, :-1].argmax(1) == labels[1:])[labels[1:] >= 0].tolist()
    assert 0.1 < summary("a")["val"]["token_accuracy"] == pytest.approx(sum(right) / len(right))
    assert "train/token_accuracy" in metrics("a")[0] and summary("a")["best"]["of"] == "lowest val/loss"


def focal(tokens):
    return -((1 - tokens.log_probabilities.exp()) ** 200) * tokens.log_probabilities * (tokens.ids != rewarded.END)


def test_a_loss_over_tokens_is_one_function_and_keeps_packing(capsys):
    model, own = chat_models.saved()
    start, chats = weights_of(model), chat_models.chats(5)
    chat_models.write("t.jsonl", chats)
    found = one_step.ours("experiment=sft", f"task.loss={__name__}.focal")
    losses = []
    for tokens, labels in (map(torch.tensor, chat_models.by_hand(own, chat)) for chat in chats):
        plain = functional.cross_entropy(model(tokens[None]).logits[0, :-1], labels[1:], reduction="none")
        losses.append(((1 - (-plain).exp()) ** 200 * plain * (labels[1:] != rewarded.END))[labels[1:] >= 0])
    torch.cat(losses).mean().backward()
    assert_same_gradient(found, {name: start[name] - p.grad for name, p in model.named_parameters()}, start)
    assert "samples are packed" in capsys.readouterr().out


@pytest.mark.parametrize("task", ["sft", "seq2seq"])
def test_sampled_answers_do_not_depend_on_the_batch_size(task):
    chat_models.saved("gpt2") if task == "sft" else hub_models.encoder_decoder()
    longest = "a" * 234 if task == "sft" else "card"  # it leaves a chat model room for three tokens
    Path("q.txt").write_text("\n".join(["my card", "my card", longest, *(text for text, _ in hub_models.rows(4))]))
    words = (f"experiment={task}", "model.name=base", "input=q.txt", "predict.temperature=1.5", "predict.tokens=8")
    answers = [predicted(*words, "train.precision=fp32", f"train.eval_batch_size={size}") for size in (1, 3, 8)]
    assert answers[0] == answers[1] == answers[2] != predicted(*words, "seed=1")
    assert answers[0][0] != answers[0][1]


def test_sampled_answers_keep_to_the_models_own_settings():
    model, _ = chat_models.saved()
    model.generation_config.update(do_sample=True, top_k=1)
    model.generation_config.save_pretrained("base")
    Path("q.txt").write_text("one\ntwo\n")
    words = ("experiment=sft", "model.name=base", "input=q.txt", "predict.tokens=8")
    assert predicted(*words, "predict.temperature=3") == predicted(*words)
