"""The training commands of the chat tutorial on two simulated GPUs, with a tiny model in place of theirs."""

import re
import shlex

import chat_models
import pytest
from harness import ROOT, metrics, on_simulated_gpu, summary, torchrun


@on_simulated_gpu
@pytest.mark.parametrize("strategy", ["auto", "fsdp"])
def test_two_gpus_take_the_tuned_step_whole_and_sharded(strategy):
    chat_models.saved(hidden_size=64, intermediate_size=128, head_dim=32)
    chat_models.write("chats.jsonl", chat_models.chats(14))
    chat_models.write("liked.jsonl", chat_models.pairs(14))
    tutorials = (ROOT / "docs/tutorials.md").read_text().replace("\\\n", "")
    text = tutorials.partition("## Fine-tune a chat model")[2]
    for line in re.findall(r"^torchrun .* -m trainer (.*)", text, re.M):
        words = shlex.split(line.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "base"))
        torchrun(2, *words, f"distributed.strategy={strategy}", "predict.tokens=2").ok()
    for folder in ("runs/a", "runs/b"):
        assert len(summary(folder)["tuned_step"]["used"]) == 5 and not summary(folder)["tuned_step"]["gave_way"]
        assert summary(folder)["strategy"] == {"auto": "ddp", "fsdp": "fsdp"}[strategy]
    assert metrics("runs/b")[0]["train/loss"] == pytest.approx(0.693147, abs=1e-5)
