"""experiment=seq2seq and experiment=token_classifier, against transformers and the usual libraries of metrics."""

import json
import random
import re
from pathlib import Path

import architectures
import chat_models
import hub_models
import pytest
import transformers
from harness import summary
from inprocess import here

import trainer
from trainer.errors import UserError
from trainer.tasks.entities import entities, read_scheme

COLUMNS = ("model.name=base", "data.input=x", "data.target=y", "train.precision=fp32")
CPU = {"overrides": ["devices=cpu"]}


@pytest.mark.parametrize(("kind", "metric"), [("t5", "chrf"), ("bart", "rouge")])
def test_seq2seq_scores_what_its_export_generates(kind, metric):
    import sacrebleu
    from rouge_score.rouge_scorer import RougeScorer

    hub_models.encoder_decoder(kind)
    pairs = hub_models.text_pairs(12)
    hub_models.write_csv("t.csv", pairs, ("x", "y"))
    settings = (
        f"task.metric={metric}",
        "data.prefix='the '",
        "optimizer.lr=0.02",
        "train.steps=30",
        "train.steps_per_epoch=30",
    )
    here(
        "experiment=seq2seq", *COLUMNS, *settings, "data.train=t.csv", "data.val=t.csv", "predict.tokens=6", "run.dir=a"
    )
    here("run.dir=a", "command=export", "output=out/")
    own, model = (
        transformers.AutoTokenizer.from_pretrained("out"),
        transformers.AutoModelForSeq2SeqLM.from_pretrained("out"),
    )
    outputs, total, count = [], 0, 0
    for text, target in pairs:
        inputs, labels = (
            own("the " + text, return_tensors="pt").input_ids,
            own(text_target=target, return_tensors="pt").input_ids,
        )
        outputs.append(own.decode(model.generate(inputs, max_new_tokens=6)[0], skip_special_tokens=True))
        total, count = total + model(inputs, labels=labels).loss.item() * labels.numel(), count + labels.numel()
    scores, targets = summary("a")["val"], [target for _, target in pairs]
    assert scores["loss"] == pytest.approx(total / count, abs=1e-5)
    if metric == "chrf":
        assert 10 < scores["chrf"] == sacrebleu.corpus_chrf(outputs, [targets]).score
    else:
        each = [
            RougeScorer(["rougeL"], True).score(*pair)["rougeL"].fmeasure for pair in zip(targets, outputs, strict=True)
        ]
        assert 10 < scores["rouge_l"] == pytest.approx(100 * sum(each) / len(each))
    assert [row["output"] for row in trainer.predict("a", "t.csv", **CPU)] == outputs
    assert trainer.predict("a", pairs[0][0], **CPU)[0]["output"] == outputs[0]


def test_targets_that_the_tokenizer_cannot_write_are_counted(capsys):
    hub_models.encoder_decoder()
    hub_models.write_csv("t.csv", [("cat", "Кошка"), ("dog", "dog")], ("x", "y"))
    here("experiment=seq2seq", *COLUMNS, "data.train=t.csv", "command=preview")
    assert "1 of the targets in t.csv have characters" in "".join(capsys.readouterr())


def test_entities_are_those_that_seqeval_finds():
    from seqeval.metrics.sequence_labeling import get_entities

    draw = random.Random(0)
    names = ["O", "B-A", "I-A", "B-B-C", "I-B-C", "E-A", "S-A"]
    for _ in range(500):
        tags = draw.choices(names, k=8)
        assert entities(tags, read_scheme(names)) == [
            (kind, start, last + 1) for kind, start, last in get_entities(tags)
        ]


def test_words_are_tagged_at_their_first_token_and_long_sentences_lose_none(capsys):
    from seqeval.metrics import f1_score

    own = architectures.tokenizer("sentencepiece with an end", pad_token="<unk>")
    hub_models.bert("base", vocab_size=len(own))
    own.save_pretrained("base")
    draw, names = random.Random(0), ["O", "B-FRUIT", "I-FRUIT"]
    kinds = {"figplum": 1, "pear": 1, "limekiwi": 2, "is": 0, "then:": 0}
    sentences = [draw.choices(list(kinds), k=draw.randint(1, 12)) for _ in range(30)]
    chat_models.write("t.jsonl", [{"x": words, "y": [kinds[word] for word in words]} for words in sentences])
    job = "experiment=token_classifier", *COLUMNS, "data.train=t.jsonl", "data.val=t.jsonl", "data.max_length=12"
    with pytest.raises(UserError, match=r"row 1: its tags are numbers.*data.labels"):
        here(*job)
    job = *job, f"data.labels=[{','.join(names)}]"
    here(*job, "command=preview", "preview.samples=99")
    assert re.search(r"▁lime⟦I-FRUIT⟧ k\w*( \w+)* [▁<]", capsys.readouterr().out)
    here(*job, "optimizer.lr=0.01", "train.epochs=2", "run.dir=a")
    given, true = (
        [row["output"] for row in trainer.predict("a", "t.jsonl", **CPU)],
        [[names[kinds[w]] for w in s] for s in sentences],
    )
    scores = (
        summary("a")["val"]
        if summary("a")["best"]["step"] == summary("a")["step"]
        else trainer.evaluate("a", **CPU)["val"]
    )
    assert scores["count"] == sum(map(len, sentences)) and 0.2 < scores["f1"] == pytest.approx(f1_score(true, given))
    assert scores["f1"] < 1
    here("run.dir=a", "command=export", "output=out/")
    found = transformers.pipeline("token-classification", "out", ignore_labels=[], device="cpu")("pear is pear")
    (row,) = trainer.predict("a", "pear is pear", **CPU)
    assert [token["entity"] for token in found] == row["output"] and row["output_words"] == ["pear", "is", "pear"]

    Path("bad.jsonl").write_text(json.dumps({"x": "pear is", "y": "O"}))
    with pytest.raises(UserError, match="row 1: it has 2 words and 1 tags"):
        here(*job, "data.train=bad.jsonl")
