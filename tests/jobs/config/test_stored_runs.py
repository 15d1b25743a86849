"""Runs of transformers models that earlier releases stopped after three steps. A folder is named after its commit."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from harness import TESTS, checkpoint, summary
from inprocess import here

import trainer

FORMATS = {
    "cec5c37-table": 1,
    "cec5c37-adapters": 2,
    "18f170c-flan": 1,  # its head is its own though its config says tied, as Flan-T5's is
    "18f170c-embeddings": 1,
    "18f170c-adapters": 2,
    "18f170c-sharded": 3,
}
# Today, the texts of a table no longer share a window. So its samples are others, and so is its loss.
READ_OTHERWISE = "cec5c37-adapters"


@pytest.mark.parametrize("name", FORMATS)
def test_a_stored_run_opens_with_its_weights_and_finishes(name, capsys):
    shutil.copytree(TESTS / "stored" / name, ".", dirs_exist_ok=True)
    stored, scores = checkpoint("run", "step-3.pt"), summary("run")["val"]
    assert stored["format"] == FORMATS[name]
    opened = trainer.load_model("run", "last").state_dict()
    torch.testing.assert_close({key: opened[key] for key in stored["model"]}, dict(stored["model"]), rtol=0, atol=0)
    here("run.dir=run", "command=evaluate", "output=scores.json")
    if name != READ_OTHERWISE:
        assert json.loads(Path("scores.json").read_text())["val"]["loss"] == pytest.approx(scores["loss"], rel=1e-4)

    here("run.dir=run", "train.max_steps=4")
    here("run.dir=run", "train.max_steps=null")
    assert (summary("run")["status"], summary("run")["epoch"]) == ("finished", 2)
    printed = capsys.readouterr().out
    assert printed.count("continuing from step") == 2 and "rules" not in Path("run/config.yaml").read_text()
    assert printed.count("corrected rules") == name.startswith("cec5c37")
    assert printed.count("this release reads") == (name == READ_OTHERWISE)
    here("run.dir=run", "command=export", "output=out/")
    assert transformers.AutoConfig.from_pretrained("out").model_type


def test_a_stored_flan_run_is_exported_with_both_matrices():
    shutil.copytree(TESTS / "stored/18f170c-flan", ".", dirs_exist_ok=True)
    stored = checkpoint("run", "step-3.pt")["model"]
    here("run.dir=run", "command=export", "output=out/")
    exported = transformers.AutoModelForSeq2SeqLM.from_pretrained("out")
    assert torch.equal(exported.lm_head.weight, stored["lm_head.weight"])
    assert torch.equal(exported.shared.weight, stored["shared.weight"])
    assert not torch.equal(stored["shared.weight"], stored["lm_head.weight"])
