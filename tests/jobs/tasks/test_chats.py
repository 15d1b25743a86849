"""experiment=sft: the layouts of rows, what is scored, and what comes after training."""

import json
import logging
import re
from pathlib import Path

import chat_models
import hub_models
import pytest
import torch
import transformers
from chat_models import by_hand, says, write
from harness import checkpoint, metrics, solo, summary
from inprocess import here

import trainer
from trainer.data.chats import Chats
from trainer.errors import UserError

SFT = ("experiment=sft", "model.name=base", "data.train=t.jsonl", "train.precision=fp32", "predict.tokens=8")
SYSTEM = {"role": "system", "content": "s"}


def shown(rows, path="t.jsonl", kind="text", own=None, **settings):
    """Each sequence as text, with its scored parts in brackets."""
    own = own or chat_models.tokenizer()
    source = Chats(target_kind=kind, train=path if rows is None else write(path, rows), **settings)
    info = source.describe({})
    info.tokenizer, texts = own, []
    for sample in source.open("train", info):
        for sequence in sample:
            marked = [
                f"[{own.decode(t)}]" if label >= 0 else own.decode(t)
                for t, label in zip(*sequence.values(), strict=True)
            ]
            texts.append("".join(marked).replace("][", "").replace("<|im_start|>", "<").replace("<|im_end|>", ">"))
    return texts


ONE = "<user\nq>\n<assistant\n[a>]"
TWO = f"{ONE}\n<user\nr>\n<assistant\n[b>]"
LAYOUTS = {
    "messages": ({"messages": says("q", "a", "r", "b")}, TWO),
    "a last question": ({"messages": says("q", "a", "r")}, ONE),
    "capitals": ({"Messages": [{"Role": "User", "Content": "q"}, {"Role": "ASSISTANT", "Content": "a"}]}, ONE),
    "parts": ({"messages": says([{"type": "text", "text": "q"}], [{"type": "text", "text": "a"}])}, ONE),
    "JSON in a cell": ({"messages": json.dumps(says("q", "a"))}, ONE),
    "a weight of 0": (
        {"messages": [says("q")[0], {"role": "assistant", "content": "a", "weight": 0}, *says("r", "b")]},
        TWO.replace("[a>]", "a>"),
    ),
    "ShareGPT": (
        {"system": "s", "conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]},
        f"<system\ns>\n{ONE}",
    ),
    "Alpaca": ({"instruction": "q", "input": "", "output": "a"}, ONE),
    "Alpaca with an input": (
        {"instruction": "q", "input": "i", "output": "a", "text": "x"},
        ONE.replace("q", "q\n\ni"),
    ),
    "Alpaca with a history": ({"instruction": "r", "output": "b", "history": [["q", "a"]]}, TWO),
    "Dolly": ({"instruction": "q", "context": "c", "response": "a"}, ONE.replace("q", "q\n\nc")),
    "a number as the answer": ({"question": "q", "answer": 0}, ONE.replace("[a", "[0")),
    "chats as prompt and completion": (
        {"prompt": says("q", "a", "r"), "completion": says("", "b")[1:]},
        TWO.replace("[a>]", "a>"),
    ),
    "texts as prompt and completion": ({"prompt": "q ", "completion": "a"}, "q [a</s>]"),
    "text": ({"text": "abc"}, "a[bc</s>]"),
    "tokens": (
        {"input_ids": [67, 68, 69, 0], "completion_mask": [0, 0, 1, 1], "attention_mask": [1, 1, 1, 0]},
        "ab[c]",
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_read_alike_from_every_kind_of_file(layout):
    import datasets

    row, expected = LAYOUTS[layout]
    Path("t.json").write_text(json.dumps([row], indent=2))
    datasets.Dataset.from_list([row]).to_parquet("t.parquet")
    assert shown([row]) == shown(None, "t.json") == shown(None, "t.parquet") == [expected]
    assert shown(None, [row]) == shown(None, datasets.Dataset.from_list([row]).to_iterable_dataset()) == [expected]


def test_named_columns_and_train_on():
    hub_models.write_csv("t.csv", [("q", "a")], ("Frage", "Antwort"), delimiter=";")
    assert shown(None, "t.csv", input="frage", target="Antwort") == [ONE]
    hub_models.write_csv("t.csv", [("q", "", "a")], ("Instruction", "Input", "Output"), delimiter=";")
    assert shown(None, "t.csv") == [ONE]
    assert shown([says("q", "a", "r", "b")], train_on="last") == [TWO.replace("[a>]", "a>")]
    assert shown([says("q", "a")], train_on="all") == ["<[user\nq>\n<assistant\na>]"]


def test_parquet_adds_no_null_to_a_tool_call_and_arguments_in_json_are_not_quoted_twice():
    import datasets

    from trainer.text.chat.template import DEFAULT

    def calling(arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        return {"messages": [says("q")[0], {"role": "assistant", "content": None, "tool_calls": [call]}]}

    own = chat_models.tokenizer(DEFAULT)
    datasets.Dataset.from_list([calling({"x": 1}), calling({"y": "z"})]).to_parquet("t.parquet")
    found = shown(None, "t.parquet", own=own)
    assert found == shown([calling('{"x": 1}'), calling('{"y": "z"}')], own=own)
    assert '[<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>>]' in found[0]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [{"role": "narrator", "content": "x"}]}, "has the role 'narrator'"),
        ({"messages": [{"content": "x"}]}, "has no role"),
        ({"messages": says("q", None)}, "message 2 of its messages has no content"),
        ({"messages": ["q", "a"]}, "must be an object"),
        ({"messages": "hello"}, "not JSON"),
        ({"messages": says([{"type": "image"}], "a")}, "1 image place"),
        ({"messages": says([{"type": "video"}], "a")}, "a part of the type video"),
        ({"messages": says("q", "a"), "video": "a.mp4"}, "has video, which this task cannot take"),
        ({"messages": chat_models.CALLING}, "drops the tool call of message 2"),
        ({"messages": says("q", "a"), "tools": chat_models.TOOLS}, "drops its tools"),
        ({"instruction": "q", "output": {"a": True}}, "Write it as text"),
        ({"chosen": "a", "rejected": "b"}, "experiment=dpo"),
        ({"prompt": "a", "completion": "b", "label": False}, "label"),
        ({"input_ids": [1, 2], "labels": [1]}, "2 input_ids and 1 labels"),
        ({"input_ids": [1, 9999]}, "the token 9999"),
        ({"mesages": "bar"}, "has mesages, and no messages"),
    ],
)
def test_a_malformed_row_is_named(row, cause):
    with pytest.raises(UserError, match=f"t.jsonl, row 2: .*{re.escape(cause)}"):
        shown([says("q", "a"), row])


def test_rows_with_nothing_to_learn_and_long_ones_are_counted(caplog):
    rows = [says("q", "a", "r", "b" * 50), says("q", "a" * 50), says("q"), says("q", " "), says("q", "a")]
    with caplog.at_level(logging.INFO, "trainer"):
        assert shown(rows, max_length=40, max_skipped=0.6) == [ONE, ONE]
    assert "skipped 2 of 5" in caplog.text and "row 3: it has no turn" in caplog.text
    assert "1 cut after a whole turn to fit data.max_length=40" in caplog.text and "1 left out" in caplog.text
    with pytest.raises(UserError, match=r"3 of 5 samples .* data.max_skipped"):
        shown(rows, max_length=40)
    assert shown([{"text": "abcdefg"}], max_length=4) == ["a[bcd]", "d[efg]", "g[</s>]"]
    with pytest.raises(UserError, match=r"no sample of data.train fits"):
        shown([says("q", "a" * 5_000_000)], max_length=40)


def test_the_layouts_of_preference_pairs():
    chosen, rejected = says("q", "a"), says("q", "b")
    rows = [
        {"prompt": chosen[:1], "chosen": chosen[1:], "rejected": rejected[1:]},
        {"chosen": chosen, "rejected": rejected},
        {"prompt": "q", "chosen": chosen, "rejected": rejected, "messages": chosen},
        {"prompt": chosen[:1], "chosen": "a", "rejected": "b"},
        {"question": "q", "chosen": "a", "rejected": "b"},
        {
            "conversations": chosen[:1],
            "chosen": {"from": "gpt", "value": "a"},
            "rejected": {"from": "gpt", "value": "b"},
        },
    ]
    assert shown(rows, kind="preference") == ["<user\nq>\n<assistant\n[a>\n]", "<user\nq>\n<assistant\n[b>\n]"] * len(
        rows
    )
    texts = [{"prompt": "q", "chosen": " a", "rejected": " b"}, {"chosen": "q a", "rejected": "q b"}]
    assert shown(texts, kind="preference") == ["q[ a</s>]", "q[ b</s>]"] * 2


def test_a_run_from_chats_to_answers_and_an_export(capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    chat_models.saved(initializer_range=0.02, hidden_size=32)
    chats = [says(question, answer) for question, answer in zip("abcd", ["yes", "no", "yes", "maybe"], strict=True)]
    write("t.jsonl", chats)
    here(*SFT, "command=preview", "preview.samples=1")
    assert "<|im_start|>assistant\n⟦yes<|im_end|>⟧" in capsys.readouterr().out
    here(
        *SFT,
        "data.val=t.jsonl",
        "optimizer.lr=0.02",
        "train.steps=100",
        "train.steps_per_epoch=100",
        "train.batch_size=4",
        "run.dir=a",
    )
    assert summary("a")["val"]["count"] == 17
    assert all(
        row["train/tokens_per_second"] > row["train/samples_per_second"]
        for row in metrics("a")
        if "train/samples_per_second" in row
    )
    board = EventAccumulator("a/tensorboard").Reload()
    tags = "train/inputs/text_summary", "sample/text_summary"
    texts = {tag: board.Tensors(tag)[0].tensor_proto.string_val[0].decode() for tag in tags}
    assert "⟦yes&lt;|im_end|&gt;⟧" in texts["train/inputs/text_summary"] and "⟦no⟧" in texts["sample/text_summary"]

    assert trainer.predict("a", "d", overrides=["devices=cpu"]) == [{"text": "maybe"}]
    write("asked.jsonl", [chats[3], {"prompt": "b"}, {"prompt": "x" * 300}, says("a")])
    here("run.dir=a", "command=predict", "input=asked.jsonl", "output=o.jsonl", "train.eval_batch_size=3")
    rows = [json.loads(line) for line in Path("o.jsonl").read_text().splitlines()]
    assert [(row.get("output"), row.get("finished")) for row in rows] == [
        ("maybe", True),
        ("no", True),
        (None, None),
        ("yes", True),
    ]
    assert "must have 1 to 255" in rows[2]["error"]
    Path("asked.txt").write_text("b\r\n\r\nd\r\n")
    rows = trainer.predict("a", "asked.txt", overrides=["devices=cpu"])
    assert [row.get("output") for row in rows] == ["no", None, "maybe"]
    with pytest.raises(UserError, match="no file matches"):
        here("run.dir=a", "command=predict", "input=askd.txt")

    here("run.dir=a", "command=export", "output=out/")
    assert generated("out", ["a", "d", "a longer one"])[:2] == ["yes<|im_end|>", "maybe<|im_end|>"]


def generated(folder, questions):
    own, model = (
        transformers.AutoTokenizer.from_pretrained(folder),
        transformers.AutoModelForCausalLM.from_pretrained(folder),
    )
    batch = own.apply_chat_template(
        [says(q) for q in questions], add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    new = model.generate(**batch, max_new_tokens=12, pad_token_id=0)[:, batch["input_ids"].shape[1] :]
    return [own.decode(row[row != 0]) for row in new]


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_base_model_learns_a_default_template_and_its_new_tokens_under_adapters(is_tied):
    base, _ = chat_models.saved(own=chat_models.tokenizer(None, ()), tie_word_embeddings=is_tied, hidden_size=64)
    write("t.jsonl", [says("a", "yes"), says("bb", "yes")])
    lengths = "train.steps=50", "train.steps_per_epoch=50", "train.batch_size=2", "data.val_fraction=0"
    here(*SFT, *lengths, "model.lora_rank=8", "optimizer.lr=0.01", "run.dir=a")
    here("run.dir=a", "command=export", "output=out/")
    assert generated("out", ["a", "bb"]) == ["yes<|im_end|>"] * 2
    rows = transformers.AutoModelForCausalLM.from_pretrained("out").get_input_embeddings().weight
    assert len(rows) == 261 and torch.equal(rows[:259], base.get_input_embeddings().weight)


def test_a_template_file_is_used_and_kept_by_the_run():
    chat_models.saved()
    write("t.jsonl", chat_models.chats(8))
    Path("mine.jinja").write_text(chat_models.CHATML.replace("im_end", "fin_end"), encoding="utf-8-sig")
    here(*SFT, "data.chat_template=mine.jinja", "train.epochs=2", "train.max_steps=1", "run.dir=a")
    Path("mine.jinja").unlink()
    here("run.dir=a", "train.max_steps=2")
    here("run.dir=a", "command=export", "output=out/")
    own = transformers.AutoTokenizer.from_pretrained("out")
    assert own.apply_chat_template(says("q"), tokenize=False) == "<|im_start|>user\nq<|fin_end|>\n"
    assert own.convert_tokens_to_ids("<|fin_end|>") in transformers.GenerationConfig.from_pretrained("out").eos_token_id


def stream():
    yield from ({"messages": chat} for chat in chat_models.chats(8))


def test_a_file_a_stream_and_a_python_call_train_alike():
    model, own = chat_models.saved()
    write("t.jsonl", chat_models.chats(8))
    same = (
        "train.batch_size=8",
        "train.steps=1",
        "optimizer=sgd",
        "optimizer.lr=0.1",
        "schedule=constant",
        "train.clip_norm=null",
    )
    here(*SFT, *same, "data.val_fraction=0", "run.dir=file")
    here(*SFT[:2], SFT[3], *same, "+data.train._target_=test_chats.stream", "train.steps_per_epoch=1", "run.dir=stream")
    given = transformers.AutoModelForCausalLM.from_pretrained("base")
    given.tokenizer = own
    words = [SFT[0], SFT[3], *same, "data.val_fraction=0", "devices=cpu", "run.dir=call"]
    trainer.fit(given, list(stream()), overrides=words)
    assert given.config._attn_implementation == "sdpa"

    samples = [by_hand(own, chat) for chat in chat_models.chats(8)]
    counts = [sum(label >= 0 for label in labels) for _, labels in samples]
    losses = [model(torch.tensor([tokens]), labels=torch.tensor([labels])).loss for tokens, labels in samples]
    (sum(map(torch.mul, losses, counts)) / sum(counts)).backward()
    for run in ("file", "stream", "call"):
        for name, value in model.named_parameters():
            torch.testing.assert_close(checkpoint(run)["model"][name], value - 0.1 * value.grad, atol=1e-6, rtol=0)
    scores = trainer.evaluate("file", list(stream()), overrides=["devices=cpu"])["val"]
    assert scores["count"] == sum(counts)


class OnAKnownGPU:
    """This hook makes the job's GPU a known one, and has even a tiny vocabulary go in parts."""

    def __init__(self):
        from trainer.tasks.language import log_probabilities
        from trainer.training import tokens

        tokens._PEAKS[""], log_probabilities.BLOCK_ENTRIES = 1, 4000

    def on_start(self, run):
        assert run.model.config._attn_implementation == "eager"


@pytest.mark.gpu(simulated=True)
def test_the_share_of_the_peak_is_logged_on_a_known_gpu():
    chat_models.saved()
    write("t.jsonl", chat_models.chats(32))
    more = "train.precision=bf16", "model.attention=eager", "+hooks.own._target_=test_chats.OnAKnownGPU"
    solo(*SFT, *more, "data.val_fraction=0", "run.dir=a").ok()
    row = next(row for row in metrics("a") if "train/tokens_per_second" in row)
    assert row["train/share_of_peak"] == pytest.approx(row["train/tokens_per_second"] * 6 * 2560 / 1e12)
    assert 5 < row["train/loss"] < 8
