"""What the configs and pickles of earlier releases name must stay where it is."""

import shutil
from pathlib import Path

import planted
import pytest
import torch
from architectures import saved
from harness import TESTS, checkpoint, summary
from hydra.utils import get_object
from stored_runs import NOTING_THE_START, assert_continued

import trainer
from trainer.given import passed
from trainer.migrations import MOVED
from trainer.protocols import DataInfo
from trainer.tasks.batches import BatchReader
from trainer.tasks.causal_lm import CausalLM

# Each target that a release has had in configs/, and what users' code and pickles may name. Never remove one.
PATHS = {
    "trainer.data": "chats.Chats cifar10.Cifar10 custom.Datasets image_folder.ImageFolder linear.LinearData "
    "mnist.Mnist mnist.FashionMnist mnist.MnistSample shards.Shards table.open_table tagged_words.TaggedWords "
    "text.Text text_pairs.TextPairs text_tuples.TextTuples",
    "trainer.models": "classic.AlexNet classic.CifarResNet classic.OverFeat convnet.ConvNet recurrent.RecurrentModel "
    "hub.building.transformers_model zoo.timm_model zoo.torchvision_model",
    "trainer.tasks": "batches.BatchReader causal_lm.CausalLM classification.Classification dpo.DPO "
    "embeddings.Embeddings language_model.LanguageModel multilabel.Multilabel regression.Regression "
    "segmentation.Segmentation seq2seq.Seq2Seq token_classification.TokenClassification",
    "trainer": "given.passed errors.UserError errors.JobError errors.Diverged protocols.Outcome protocols.DataInfo "
    "protocols.Resident protocols.UnreadableSample protocols.draw_on_host protocols.take_rows",
}
RELEASED = {f"{package}.{name}" for package, names in PATHS.items() for name in names.split()}


def test_every_path_that_a_stored_run_can_name_imports():
    assert all(callable(get_object(path)) for path in RELEASED | set(MOVED.values()))


def test_a_stored_pickle_finds_a_class_that_has_moved():
    old = "trainer.tasks.phases.Phases"
    module, _, name = old.rpartition(".")
    Path("task.pickle").write_bytes(f"c{module}\n{name}\n.".encode())
    assert passed("task", ".") is get_object(MOVED[old])


def test_a_run_that_an_earlier_fit_stored_opens_and_continues():
    stored, val = TESTS / "stored/format-1-fit", planted.Points(101, 1)
    shutil.copytree(stored / "run", "a")
    assert trainer.evaluate("a", val, weights="last")["val"] == pytest.approx(summary("a")["val"])
    torch.testing.assert_close(
        trainer.load_model("a", "last").state_dict(), checkpoint("a", "step-7.pt")["model"], rtol=0, atol=0
    )
    overrides = ["run.dir=a", "train.max_steps=null", NOTING_THE_START]
    trainer.fit(planted.Net(norm=True), planted.Points(), val, overrides=overrides)
    assert_continued("a", stored / "run", stored / "finished.pt")


def test_tasks_that_an_earlier_release_pickled_work_without_todays_attributes():
    reader, task = BatchReader.__new__(BatchReader), CausalLM.__new__(CausalLM)
    vars(reader).update(_input_key=None, _target_key=None, _targets=("label",))
    vars(task).update(_info=DataInfo())
    batch = {"x": torch.ones(2, 6), "label": torch.zeros(2), "unused": torch.ones(2)}
    assert reader.inputs(batch, planted.Net()) == ((batch["x"],), {})
    tokens = torch.tensor([[1, 7, 8]])
    assert task(saved()[0], {"input_ids": tokens, "completion_mask": torch.tensor([[0, 0, 1]])}, None).count == 1
