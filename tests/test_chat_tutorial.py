"""The commands of docs/chat-tutorial.md as they stand there, with the published model and no further key."""

import re
import shlex
from pathlib import Path

import chat_models
import pytest
from harness import ROOT, ForkedJob, gpu_overrides, metrics, on_simulated_gpu, summary, torchrun_command

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (ROOT / "docs/chat-tutorial.md").read_text()


@pytest.fixture
def commands():
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns=["*/*"])
    except Exception as error:
        pytest.skip(f"the hub does not answer: {error}")
    questions = [f"Where is my {thing}?" for thing in ("card", "parcel", "refund", "order", "key", "ticket", "loan")]
    chats = [
        chat_models.says(f"{word}{question}", "It is on its way.") for word in ("", "Hi! ") for question in questions
    ]
    rejected = [{"role": "assistant", "content": "No idea."}]
    chat_models.write("chats.jsonl", chats)
    chat_models.write("liked.jsonl", [{"prompt": chat[:1], "chosen": chat[1:], "rejected": rejected} for chat in chats])
    Path("questions.txt").write_text("Say hello.\n")
    lines = "".join(re.findall(r"```sh\n(.*?)```", TEXT, re.S)).replace("\\\n", "").splitlines()
    return [shlex.split(line) for line in lines]


def run(words, *more):
    overrides = [*words[words.index("trainer") + 1 :], *more]
    command = (
        torchrun_command(2, *overrides) if words[0] == "torchrun" else ["-m", "trainer", *gpu_overrides(), *overrides]
    )
    with ForkedJob(command, env={"SIMULATED_MEMORY_MB": 16_000}) as job:
        return job.finish(900).ok().output


def test_two_ranks_on_the_cpu_reach_an_export_that_plain_transformers_answers_with(commands, capsys):
    outputs = [run(words) for words in commands]
    assert "⟦It is on its way.<|im_end|>⟧" in outputs[0] and summary("runs/b")["world_size"] == 2
    capsys.readouterr()
    exec(re.search(r"```python\n(.*?)```", TEXT, re.S)[1], {})
    answer = capsys.readouterr().out.strip()
    assert answer and answer in outputs[3]


@on_simulated_gpu
@pytest.mark.parametrize("strategy", ["auto", "fsdp"])
def test_two_gpus_take_the_tuned_step_whole_and_sharded(commands, strategy):
    for words in commands[1:3]:  # generating takes the simulation a second for each token
        run(words, f"distributed.strategy={strategy}", "predict.tokens=2")
    for folder in ("runs/a", "runs/b"):
        assert len(summary(folder)["tuned_step"]["used"]) == 5 and not summary(folder)["tuned_step"]["gave_way"]
        assert summary(folder)["strategy"] == {"auto": "ddp", "fsdp": "fsdp"}[strategy]
    assert metrics("runs/b")[0]["train/loss"] == pytest.approx(0.693147, abs=1e-5)
