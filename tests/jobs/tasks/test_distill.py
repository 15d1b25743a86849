"""experiment=distill against TRL and against plain formulas, and which teachers it takes."""

import shutil

import chat_models
import one_step
import pytest
import rewarded
import torch
from harness import metrics, summary
from inprocess import here
from one_step import assert_same_gradient, weights_of
from torch.nn import functional

from trainer.errors import UserError
from trainer.tasks import distill
from trainer.tasks.language import log_probabilities

DISTILL = ("experiment=distill", "task.teacher=teacher")
ON_POLICY = ("task.on_policy=true", "task.max_new_tokens=5")


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(log_probabilities, "BLOCK_ENTRIES", 1)
    monkeypatch.setattr(distill, "_LEAST_ROWS", 7)


@pytest.mark.parametrize(("loss", "beta", "temperature"), [("auto", 1, 1), ("forward_kl", 0, 2), ("jsd", 0.5, 1)])
def test_the_gradient_on_own_answers_is_trls(loss, beta, temperature, small_chunks):
    import trl

    model, own = chat_models.saved()
    start = weights_of(model)
    teacher = rewarded.write_other("teacher", "gemma2", attn_logit_softcapping=None)
    chat_models.write("t.jsonl", rewarded.prompts(9))
    words = (f"task.loss={loss}", f"task.temperature={temperature}", "task.sampler=rewarded.fixed_answers")
    found = one_step.ours(*DISTILL, *ON_POLICY, *words)
    own.pad_token = "<unk>"
    settings = one_step.trls_settings(trl.DistillationConfig, 9, beta=beta, temperature=temperature)
    data = one_step.dataset(rewarded.prompts(9))
    peer = trl.DistillationTrainer(model, teacher, settings, train_dataset=data, processing_class=own)
    peer._generate_single_turn = lambda prompts, _: [rewarded.answer_to(prompt, 0) for prompt in prompts]
    assert_same_gradient(found, one_step.trls(peer), start)


def squares(student, teacher):
    return (student.exp() - teacher.exp()).square().sum(1)


def kl(student, teacher):
    return functional.kl_div(student, teacher, reduction="none", log_target=True).sum(1)


@pytest.mark.parametrize(
    ("loss", "formula", "has_head"), [("auto", kl, True), ("auto", kl, False), (f"{__name__}.squares", squares, True)]
)
def test_the_gradient_on_given_text_with_a_teacher_whose_vocabulary_is_padded(
    loss, formula, has_head, small_chunks, monkeypatch
):
    if not has_head:
        monkeypatch.setattr("trainer.tasks.language.head._fitted", lambda *_: None)
    model, own = chat_models.saved()
    start = weights_of(model)
    teacher = rewarded.write_other("teacher", vocab_size=len(own) + 7)
    chats = chat_models.chats(5)
    chat_models.write("t.jsonl", chats)
    found = one_step.ours(*DISTILL, f"task.loss={loss}")
    losses, text_losses = [], []
    for tokens, labels in (map(torch.tensor, chat_models.by_hand(own, chat)) for chat in chats):
        student, taught = (each(tokens[None]).logits[0, :-1, : len(own)][labels[1:] >= 0] for each in (model, teacher))
        losses.append(formula(student.log_softmax(1), taught.detach().log_softmax(1)))
        text_losses.append(functional.cross_entropy(student, labels[labels >= 0], reduction="none"))
    torch.cat(losses).mean().backward()
    assert_same_gradient(found, {name: start[name] - p.grad for name, p in model.named_parameters()}, start)
    assert metrics("a")[0]["train/text_loss"] == pytest.approx(torch.cat(text_losses).mean().item())


def test_no_pass_keeps_the_logits_of_all_its_tokens(small_chunks):
    chat_models.saved()
    rewarded.write_other("teacher")
    chat_models.write("t.jsonl", chat_models.chats(5))
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: shapes.append(each.shape) or each, lambda each: each):
        one_step.ours(*DISTILL)
    assert len(shapes) > 20 and not [shape for shape in shapes if shape[-1:] == (261,)]


def test_a_teacher_like_the_student_teaches_nothing_and_a_validation_has_rewards():
    rewarded.talkative()
    shutil.copytree("base", "teacher")
    chat_models.write("t.jsonl", chat_models.chats(12))
    one_step.ours(*DISTILL, *ON_POLICY, "data.val_fraction=0.25", "task.rewards=[exact_match]")
    first, val = metrics("a")[0], summary("a")["val"]
    assert first["train/loss"] == pytest.approx(0, abs=1e-6) and first["train/sampler_gap"] < 1e-5
    assert val["loss"] == pytest.approx(0, abs=1e-6) and val["reward"] == 0 and val["answer_tokens"] >= 1


def test_a_teacher_in_bf16_gives_the_loss_that_it_gives_under_autocast(monkeypatch):
    chat_models.saved()
    rewarded.write_other("teacher", "llama")
    chat_models.write("t.jsonl", chat_models.chats(3))
    one_step.ours(*DISTILL, "train.precision=bf16")
    here("run.dir=a", "command=evaluate", "evaluate.split=train", "train.precision=fp32")
    monkeypatch.setattr("trainer.assembly.companions._narrowed", lambda model, _: model)
    one_step.ours(*DISTILL, "train.precision=bf16", folder="wide")
    assert metrics("a")[0]["train/loss"] == metrics("wide")[0]["train/loss"]


def test_which_teachers_are_refused():
    chat_models.saved()
    chat_models.write("t.jsonl", chat_models.chats(3))
    rewarded.write_other("teacher")
    rewarded.write_other("swapped", own=chat_models.tokenizer(tags=("<|im_end|>", "<|im_start|>")))
    rewarded.write_other("short", max_position_embeddings=16)
    rewarded.write_other("plain", own=chat_models.tokenizer(None, ()))
    rewarded.write_reward_model("judge")
    rewarded.write_other("tied", "qwen3", "AutoModelForSequenceClassification", num_labels=1)
    one_step.ours(*DISTILL, "train.epochs=2")
    refusals = {
        "swapped": "has other tokens than the model: they differ in '<.im_",
        "plain": "has no chat template, and lacks the tokens",
        "judge": "no weights for lm_head.weight",
        "tied": "must be a language model",
        "short": "the teacher takes 16",
        "a": "is a run.*command=export",
        "./missing": "missing is not a folder.*task.teacher",
        "null": "task.teacher has no value",
    }
    for name, message in refusals.items():
        with pytest.raises(UserError, match=message):
            one_step.ours(*DISTILL, f"task.teacher={name}", folder="b")
    shutil.rmtree("teacher")
    here("run.dir=a", "command=export", "output=out/")
    rewarded.write_other("teacher", initializer_range=0.1)
    with pytest.raises(UserError, match="has other weights than when the run began"):
        here("run.dir=a", "train.max_steps=2")


def test_the_estimate_counts_the_teacher(capsys):
    chat_models.saved()
    teacher = rewarded.write_other("teacher", "llama", hidden_size=512, intermediate_size=2048)
    here(*DISTILL, "model.name=base", "command=estimate", "train.precision=fp32")
    weights = float(capsys.readouterr().out.partition("ddp")[2].split()[0])
    assert weights == pytest.approx(4 * teacher.num_parameters() / 1e9, rel=0.02)
