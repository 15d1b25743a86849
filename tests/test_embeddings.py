"""The embeddings recipe, against sentence-transformers."""

import json
from pathlib import Path

import hub_models
import numpy as np
import pytest
from harness import summary
from inprocess import here

import trainer
from trainer.errors import UserError
from trainer.models.hub.pooling import write_pooling

EMBEDDINGS = "experiment=embeddings", "model.name=bert", "data.input=q", "data.target=p", "data.val_fraction=0"


def test_embeddings_cut_texts_where_sentence_transformers_does():
    from sentence_transformers import SentenceTransformer

    hub_models.bert()
    write_pooling(Path("bert"), "mean", 16, max_length=6)
    texts = [f"{text} " * 3 for text, _ in hub_models.rows(8)]
    hub_models.write_csv("t.csv", list(zip(texts[:4], texts[4:], strict=True)), "qp")
    here(*EMBEDDINGS, "data.train=t.csv", "train.precision=fp32", "run.dir=a")
    here("run.dir=a", "command=export", "output=out/")
    model, predicted = (
        SentenceTransformer("out", device="cpu"),
        trainer.predict("a", "t.csv", overrides=["devices=cpu"]),
    )
    assert model.max_seq_length == 6
    np.testing.assert_allclose([row["vector"] for row in predicted], model.encode(texts[:4]), atol=1e-5)


def test_labelled_pairs_and_lists_of_matches_are_named(capsys):
    hub_models.bert()
    hub_models.write_csv("t.csv", [("a", "b", 1), ("c", "d", 0)], ("q", "p", "Label"))
    here(*EMBEDDINGS, "data.train=t.csv")
    assert "Label of t.csv is not used, so every row counts as a match" in "".join(capsys.readouterr())
    with pytest.raises(UserError, match="Labelled or scored pairs"):
        here(*EMBEDDINGS, "data.train=t.csv", "data.input=[q,p]", "data.target=Label")
    Path("t.jsonl").write_text(json.dumps({"q": "a", "p": ["b", "c"]}))
    with pytest.raises(UserError, match="each match a row of its own"):
        here(*EMBEDDINGS, "data.train=t.jsonl")


@pytest.mark.parametrize("pooling", ["mean", "cls"])
def test_embeddings_are_ranked_over_the_whole_set_and_exported_for_sentence_transformers(pooling):
    from sentence_transformers import SentenceTransformer

    hub_models.bert()
    texts = [text for text, _ in hub_models.rows(60)]
    hub_models.write_csv("t.csv", rows := [(texts[n], texts[20 + n // 2], texts[40 + n]) for n in range(20)], "qpn")
    job = (
        "experiment=embeddings",
        "data.train=t.csv",
        "data.val=t.csv",
        "data.input=q",
        "data.target=[p,n]",
        "train.precision=fp32",
    )
    here(*job, "model.name=bert", f"task.pooling={pooling}", "train.batch_size=8", "optimizer.lr=0.003", "run.dir=a")
    here("run.dir=a", "command=export", "output=out/")
    model, candidates = SentenceTransformer("out", device="cpu"), [*texts[20:30], *texts[40:]]
    vectors = model.encode(texts[:20])
    order = (-vectors @ model.encode(candidates).T).argsort(1).tolist()
    ranks = np.array([1 + found.index(candidates.index(row[1])) for found, row in zip(order, rows, strict=True)])
    scores = summary("a")["val"]
    assert (scores["mrr"], scores["recall_at_10"]) == pytest.approx(((1 / ranks).mean(), (ranks <= 10).mean()))
    predicted = [row["vector"] for row in trainer.predict("a", "t.csv", overrides=["devices=cpu"])]
    np.testing.assert_allclose(predicted, vectors, atol=1e-5)
    here(*job, "model.name=out", "train.batch_size=8", "command=evaluate", "output=again.json")
    assert json.loads(Path("again.json").read_text())["val"] == pytest.approx(scores, abs=1e-5)
