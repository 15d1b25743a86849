"""What a job gets when nobody has chosen, against the conventions of the model's own library."""

import copy
import shutil
from pathlib import Path

import chat_models
import hub_models
import hydra
import planted
import pytest
import timm
import timm.optim
import torch
import transformers
import yaml
from harness import CUSTOM, checkpoint, summary
from inprocess import here, unwatched
from small_fits import fit, net, points
from torch import nn

import trainer
from trainer.config.jobs import local_jobs
from trainer.config.overrides import parse
from trainer.config.schema import OptimizerConfig
from trainer.errors import UserError
from trainer.optim.ema import EMA
from trainer.optim.groups import parameter_groups

CLASSIFIER = ("experiment=text_classifier", "model.name=bert", "data.train=rows.csv")
CLASSIFIER += ("data.input=text", "data.target=label")


def stored_optimizer(run="a"):
    return yaml.safe_load(Path(run, "config.yaml").read_text())["optimizer"]


def fit_with_defaults(model, train, *words):
    with unwatched():
        return trainer.fit(model, train, overrides=["devices=cpu", "run.dir=a", "train.max_steps=1", *words])


def normed(is_pretrained, frozen=False):
    model = net(nn.LayerNorm(8))
    if is_pretrained:
        nn.init.normal_(model[1].weight, 1, 0.1)
    model[:2].requires_grad_(not frozen)
    return model


@pytest.mark.parametrize(
    ("model", "words", "rate"),
    [
        (normed(False), [], 0.01),
        (normed(True), [], 5e-5),
        (normed(True), ["optimizer=sgd"], 1e-3),
        (normed(True), ["optimizer.lr=0.01"], 0.01),
        (normed(True, frozen=True), [], 0.01),
        (normed(True), ["optimizer.freeze=[0.*,1.*]"], 0.01),
    ],
)
def test_a_rate_that_nobody_chose_suits_what_is_trained(model, words, rate):
    fit_with_defaults(copy.deepcopy(model), points(), *words)
    fit_with_defaults(copy.deepcopy(model), points(), *words, "train.max_steps=2")
    assert stored_optimizer()["lr"] == checkpoint("a")["config"]["optimizer"]["lr"] == rate


@pytest.mark.parametrize(
    ("recipe", "words", "rate"),
    [
        ("defaults: [sft]", [], 2e-5),
        ("defaults: [sft]", ["model.lora_rank=2"], 2e-4),
        ("defaults: [sft]\noptimizer: {lr: 2.0e-5}", ["model.lora_rank=2"], 2e-5),
    ],
)
def test_adapters_get_ten_times_a_recipes_default(recipe, words, rate):
    chat_models.saved(), chat_models.write("t.jsonl", chat_models.chats(4))
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/own.yaml").write_text(recipe)
    job = ["--config-dir", "mine", "experiment=own", "model.name=base", "data.train=t.jsonl", "data.val_fraction=0"]
    here(*job, *words, "run.dir=a")
    assert stored_optimizer()["lr"] == rate


@pytest.mark.parametrize(
    ("words", "rate"),
    [(["optimizer=custom", "optimizer._target_=torch.optim.RAdam"], 5e-5), (["optimizer=sgd"], 0.01)],
)
def test_another_optimizer_of_the_same_kind_keeps_the_recipes_rate(words, rate):
    given = ["experiment=text_classifier", "model.name=a", "data.train=a.csv", *words]
    assert local_jobs(parse(given), None)[0].config.optimizer.lr == rate


@pytest.mark.parametrize(("name", "layer_decay"), [("test_vit", None), ("test_vit", 0.5), ("convnext_atto", 0.5)])
def test_a_timm_model_gets_timms_decay_and_layers(name, layer_decay):
    model = timm.create_model(name)
    theirs = timm.optim.create_optimizer_v2(model, "adamw", lr=1.0, weight_decay=0.1, layer_decay=layer_decay)
    expected = {p: (g.get("lr_scale", 1.0), g["weight_decay"]) for g in theirs.param_groups for p in g["params"]}
    ours = parameter_groups(model, OptimizerConfig(lr=1.0, weight_decay=0.1, layer_decay=layer_decay))
    assert {p: (group["lr"], group["weight_decay"]) for group in ours for p in group["params"]} == expected


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
@pytest.mark.parametrize("layer", [lambda: nn.Linear(6, 5), lambda: nn.ConvTranspose1d(6, 6, 1)])
def test_an_averaged_layer_under_spectral_norm_has_a_norm_of_one(norm, layer):
    torch.manual_seed(0)
    model, inputs = norm(layer()), torch.randn(6, 6)
    ema = EMA(model, 0.5)
    for step in range(20):
        nn.init.normal_(next(p for p in model.parameters() if p.ndim > 1))
        model(inputs)
        ema.set_decay(step), ema.update()
    model.load_state_dict(copy.deepcopy(ema.state_dict()))
    model.eval()(inputs)
    assert torch.linalg.matrix_norm(model.weight.flatten(1), 2).item() == pytest.approx(1, abs=1e-3)


def test_a_training_step_is_not_left_out_unasked():
    model = net()
    model.training_step = len
    with pytest.raises(UserError, match="training_step"):
        fit(model)
    assert fit(model, "task=classification").summary["status"] == "finished"


def test_a_run_keeps_the_precision_that_auto_chose(monkeypatch):
    seen = []
    for fastest, steps in (("bf16", 1), ("fp32", 2)):
        monkeypatch.setattr("trainer.runtime.session.fastest_precision", lambda _, fastest=fastest: fastest)
        model = net()
        with model.register_forward_hook(lambda *call: seen.append(call[2].dtype)):
            fit(model, "train.precision=auto", f"train.max_steps={steps}")
    assert seen == [torch.bfloat16] * 2


def test_a_recipe_of_ones_own_reads_the_chats_of_a_python_call():
    _, tokenizer = chat_models.saved()
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/own.yaml").write_text("defaults: [sft]")
    model = transformers.AutoModelForCausalLM.from_pretrained("base")
    model.tokenizer = tokenizer
    rows = [{"messages": chat} for chat in chat_models.chats(8)]
    fit_with_defaults(model, rows, "--config-dir", "mine", "experiment=own", "data.val_fraction=0")
    assert checkpoint("a")["config"]["choices"]["data"] == "chats"


def test_fit_leaves_a_scripts_own_hydra_as_it_was():
    Path("conf").mkdir(), Path("unused").mkdir()
    Path("conf/own.yaml").write_text("width: 3")
    with hydra.initialize_config_dir(str(Path("conf").absolute()), version_base="1.3", job_name="mine"):
        fit(net(), "--config-dir", "unused")  # a folder that no earlier test has had composed
        again = hydra.compose("own", return_hydra_config=True)
    assert (again.width, again.hydra.job.name) == (3, "mine")


@pytest.mark.parametrize("bring", [shutil.move, shutil.copytree])
def test_a_project_goes_on_in_another_place(bring, monkeypatch, tmp_path):
    Path("old").mkdir(), monkeypatch.chdir("old")
    hub_models.bert(), hub_models.write_csv("rows.csv", hub_models.rows(24))
    job = [*CLASSIFIER, "train.batch_size=4", "run.dir=a"]
    here(*job, "train.max_steps=1")
    monkeypatch.chdir(tmp_path), bring("old", "new"), monkeypatch.chdir("new")
    here(*job, "train.max_steps=2")
    monkeypatch.chdir(tmp_path), shutil.move("new", "newer"), monkeypatch.chdir("newer")
    here("run.dir=a", "train.max_steps=3")
    assert summary("a")["step"] == 3


def test_a_finished_run_refuses_a_rate_that_it_would_not_use():
    here(*CUSTOM, "run.dir=a")
    before = Path("a/config.yaml").read_text()
    with pytest.raises(UserError, match=r"optimizer\.lr=0\.5 would have no effect"):
        here("run.dir=a", "optimizer.lr=0.5")
    assert Path("a/config.yaml").read_text() == before
    here("run.dir=a", "optimizer.lr=0.5", "train.epochs=3")


def test_other_rows_of_the_same_number_are_refused():
    hub_models.bert(), hub_models.write_csv("val.csv", hub_models.rows(6, 5))
    hub_models.write_csv("rows.csv", hub_models.rows(24))
    job = [*CLASSIFIER, "data.val=val.csv"]
    here(*job, "train.batch_size=4", "train.max_steps=1", "run.dir=a")
    hub_models.write_csv("rows.csv", hub_models.rows(24, 1))
    with pytest.raises(UserError, match="other samples"):
        here("run.dir=a", "train.max_steps=2")


def test_the_summary_advises_nothing_that_is_set(capsys):
    fit(planted.Net(), "train.precision=auto", "train.epochs=20", train=planted.Points())
    printed = capsys.readouterr().out
    assert "bound by" in printed and "try train.precision" not in printed
