"""The embeddings recipe, against sentence-transformers."""

import json
import shutil
from pathlib import Path

import hub_models
import numpy as np
import pytest
import torch
from harness import metrics, summary
from inprocess import here
from torch.nn import functional

import trainer
from trainer.errors import UserError

EMBEDDINGS = "experiment=embeddings", "model.name=bert", "data.input=q", "data.target=p", "data.val_fraction=0"


def sentence_model(*after_pooling, include_prompt=True, max_seq_length=None, **settings):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    encoder = Transformer(str(hub_models.bert("encoder")), max_seq_length=max_seq_length)
    modules = [encoder, Pooling(16, include_prompt=include_prompt), *after_pooling]
    model = SentenceTransformer(modules=modules, device="cpu", **settings)
    model.save("bert", create_model_card=False)
    return model


@pytest.mark.parametrize(("similarity", "words"), [("dot", ()), ("cosine", ("model.lora_rank=2",))])
def test_prompts_dense_layers_and_the_similarity_are_the_models_own(similarity, words):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense

    prompts = {"query": "the very ", "document": "a "}
    base = sentence_model(Dense(16, 8), include_prompt=False, prompts=prompts, similarity_fn_name=similarity)
    texts = [text for text, _ in hub_models.rows(8)]
    hub_models.write_csv("t.csv", list(zip(texts[:4], texts[4:], strict=True)), "qp")

    def loss_of(model):
        scores = model.similarity(model.encode_query(texts[:4]), model.encode_document(texts[4:]))
        return functional.cross_entropy(scores * (20 if similarity == "cosine" else 1), torch.arange(4)).item()

    job = ("data.train=t.csv", "data.val=t.csv", "train.precision=fp32", "optimizer.lr=0.01", "schedule=constant")
    here(*EMBEDDINGS, *job, *words, "run.dir=a")
    assert metrics("a")[0]["train/loss"] == pytest.approx(loss_of(base), abs=1e-5)
    if not words:
        shutil.rmtree("bert")
    here("run.dir=a", "command=export", "output=out/")
    exported = SentenceTransformer("out", device="cpu")
    assert summary("a")["val"]["loss"] == pytest.approx(loss_of(exported), abs=1e-5)
    assert exported.prompts == prompts and not torch.equal(exported[2].linear.weight, base[2].linear.weight)


def test_no_true_match_is_a_negative_or_a_mistake():
    base = sentence_model()
    # In the first batch, `red` has `two` by a row of the second one, and `one` is also a query.
    rows = [("red", "one"), ("red", "six"), ("cat", "two"), ("dog", "one"), ("one", "blue"), ("red", "two")]
    hub_models.write_csv("t.csv", rows, "qp")
    here(*EMBEDDINGS, "command=evaluate", "data.val=t.csv", "train.batch_size=5", "train.precision=fp32")

    def scores(query, match, others):
        negatives = [text for text in others if (query, text) not in rows and text != query]
        return 20 * base.similarity(base.encode([query]), base.encode([match, *negatives]))[0]

    losses = [-scores(*row, [match for _, match in rows[:5]]).log_softmax(0)[0] for row in rows[:5]]
    ranked = [scores(*row, {match for _, match in rows}) for row in rows]
    found = json.loads(Path("evaluation.json").read_text())["val"]
    assert found["loss"] == pytest.approx(sum(losses).item() / 6, abs=1e-5)
    assert found["mrr"] == pytest.approx(np.mean([1 / (each >= each[0]).sum().item() for each in ranked]))


def test_a_run_whose_config_holds_its_pooling_and_length_opens_with_them():
    """As runs are stored that have no files of sentence-transformers."""
    hub_models.bert()
    config = json.loads(Path("bert/config.json").read_text())
    Path("bert/config.json").write_text(json.dumps({**config, "pooling_mode": "cls", "max_seq_length": 4}))
    hub_models.write_csv("t.csv", [("cat is very red", "dog"), ("one", "two")], "qp")
    here(*EMBEDDINGS, "data.train=t.csv", "train.precision=fp32", "run.dir=a")
    state = trainer.load_model("a")(torch.tensor([hub_models.tokenizer()("cat is")["input_ids"]]))[0][0, 0].detach()
    vector = trainer.predict("a", "cat is very red", overrides=["devices=cpu"])[0]["vector"]
    np.testing.assert_allclose(vector, state / state.norm(), atol=1e-5)


def test_embeddings_cut_texts_where_sentence_transformers_does():
    from sentence_transformers import SentenceTransformer

    sentence_model(max_seq_length=6)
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


def test_labelled_pairs_and_lists_of_matches_are_named():
    hub_models.bert()
    hub_models.write_csv("t.csv", [("a", "b", 1), ("c", "d", 0)], ("q", "p", "Label"))
    with pytest.raises(UserError, match=r"Label of t\.csv marks some rows as no match"):
        here(*EMBEDDINGS, "data.train=t.csv")
    hub_models.write_csv("all.csv", [("a", "b", 1), ("c", "d", 1)], ("q", "p", "Label"))
    here(*EMBEDDINGS, "data.train=all.csv")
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
