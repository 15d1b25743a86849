"""Takes a model through train, stop, continue, evaluate, predict and export, and then to its own library.

Each kind of model is a function that writes its data and returns a Kind.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import chat_models
import generated
import numpy as np
import pytest
import torch
from architectures import PAIRS, whole_text_loss, write_pairs
from harness import summary
from torch.nn import functional

TABLE = ("data.train=t.jsonl", "data.val=t.jsonl")
COLUMNS = (*TABLE, "data.input=q", "data.target=a")
NEW_TOKENS = 3
GREEDY = (f"predict.tokens={NEW_TOKENS}", "predict.temperature=0")
ROWS = PAIRS[:4]


@dataclass
class Kind:
    words: tuple[str, ...]
    input: str
    # Checks the rows of command=predict against the export's folder. Returns the validation loss, or None.
    in_its_library: Callable


def go_through(command, kind, *words, run="a"):
    """Return the validation loss after the first step and after the second."""
    on_run = f"run.dir={run}"
    steps = ("train.batch_size=2", "train.epochs=1", "train.steps_per_epoch=2", "schedule=constant")
    command(*kind.words, *steps, "train.precision=fp32", "data.workers=0", *words, "train.max_steps=1", on_run)
    stopped = summary(run)["val"]["loss"]
    command(on_run, "train.max_steps=null")
    finished = summary(run)["val"]["loss"]
    assert summary(run)["step"] == 2 and finished != stopped
    command(on_run, "weights=last", "command=evaluate", "output=scores.json")
    assert json.loads(Path("scores.json").read_text())["val"]["loss"] == pytest.approx(finished, rel=1e-5)
    command(on_run, "weights=last", "command=predict", f"input={kind.input}", "output=answers.jsonl")
    command(on_run, "weights=last", "command=export", "output=out/")
    with torch.no_grad():
        loss = kind.in_its_library("out", list(map(json.loads, Path("answers.jsonl").read_text().splitlines())))
    assert loss is None or float(loss) == pytest.approx(finished, rel=2e-4)
    assert not [file for file in Path("out").rglob("*.[jm][sd]*") if str(Path.cwd()) in file.read_text()]
    return stopped, finished


def _opened(auto, folder):
    import transformers

    return getattr(transformers, auto).from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)


def language_model():
    def in_its_library(folder, rows):
        model, tokenizer = _opened("AutoModelForCausalLM", folder)
        for (prompt, _), row in zip(ROWS, rows, strict=True):
            tokens = tokenizer(prompt)["input_ids"]
            tokens = tokens[: -1 if tokens[-1] == tokenizer.eos_token_id else None]
            whole = model.generate(torch.tensor([tokens]), max_new_tokens=NEW_TOKENS, do_sample=False)[0]
            before, after = (tokenizer.decode(part, skip_special_tokens=True) for part in (tokens, whole))
            assert after == before + row["output"]
        return whole_text_loss(model, tokenizer, ROWS)

    write_pairs(ROWS)
    return Kind(("experiment=causal_lm", *COLUMNS, *GREEDY), "t.jsonl", in_its_library)


def chat_model(experiment):
    question = [{"role": "user", "content": "Where is my card?"}]

    def in_its_library(folder, rows):
        import transformers

        chat = transformers.pipeline("text-generation", folder, device="cpu")
        answer = chat(question, max_new_tokens=NEW_TOKENS, do_sample=False)[0]["generated_text"][-1]["content"]
        assert answer.strip() == rows[0]["output"] != ""

    chat_models.write("t.jsonl", chat_models.chats(2) if experiment == "sft" else chat_models.pairs(2))
    chat_models.write("asked.jsonl", [question])
    return Kind((f"experiment={experiment}", *TABLE, *GREEDY), "asked.jsonl", in_its_library)


@torch.no_grad()
def chat_loss(folder, file):
    """The loss of the last answers of ChatML conversations, each with the token that ends it."""
    model, tokenizer = _opened("AutoModelForCausalLM", folder)
    losses = []
    for line in Path(file).read_text().splitlines():
        *asked, answer = json.loads(line)["messages"]
        given = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_dict=False)
        wanted = tokenizer(answer["content"] + "<|im_end|>", add_special_tokens=False)["input_ids"]
        logits = model(torch.tensor([given + wanted])).logits[0, len(given) - 1 : -1]
        losses += functional.cross_entropy(logits, torch.tensor(wanted), reduction="none").tolist()
    return np.mean(losses)


def translator():
    def in_its_library(folder, rows):
        model, tokenizer = _opened("AutoModelForSeq2SeqLM", folder)
        pairs = [tokenizer(text, text_target=target, return_tensors="pt") for text, target in ROWS]
        outputs = [tokenizer.decode(model.generate(pair.input_ids)[0], skip_special_tokens=True) for pair in pairs]
        assert [output.strip() for output in outputs] == [row["output"] for row in rows]
        losses = [model(pair.input_ids, labels=pair.labels).loss.item() for pair in pairs]
        return np.average(losses, weights=[pair.labels.numel() for pair in pairs])

    write_pairs(ROWS)
    return Kind(("experiment=seq2seq", *COLUMNS, *GREEDY), "t.jsonl", in_its_library)


def _classified(task, folder, inputs, labels, rows, tolerance):
    import transformers

    found = transformers.pipeline(task, folder, device="cpu", top_k=5)(inputs)
    chances = [{one["label"]: one["score"] for one in answer} for answer in found]
    theirs = [known[row["class"]] for known, row in zip(chances, rows, strict=True)]
    assert [row["probability"] for row in rows] == pytest.approx(theirs, abs=tolerance)
    return -np.mean([np.log(known[label]) for known, label in zip(chances, labels, strict=True)])


def text_classifier():
    texts = [text for text, _ in ROWS]
    write_pairs(list(zip(texts, "abca", strict=True)))
    return Kind(
        ("experiment=text_classifier", *COLUMNS),
        "t.jsonl",
        lambda folder, rows: _classified("text-classification", folder, texts, "abca", rows, 1e-4),
    )


def tagger(sentences=("fig plum pear", "lime kiwi nut")):
    tags = ["B-PER", "O", "B-LOC"]

    def in_its_library(folder, rows):
        model, tokenizer = _opened("AutoModelForTokenClassification", folder)
        losses = []
        for sentence, row in zip(sentences, rows, strict=True):
            inputs = tokenizer(sentence, return_tensors="pt")
            starts = [sentence.index(word) for word in sentence.split()]
            logits = model(**inputs).logits[0, [inputs.char_to_token(start) for start in starts]]
            losses.append(functional.cross_entropy(logits, torch.tensor([model.config.label2id[tag] for tag in tags])))
            found = [model.config.id2label[number] for number in logits.argmax(1).tolist()]
            assert len(row["entities"]) == sum(tag != "O" for tag in found)
            for entity, tag in zip(row["entities"], (tag for tag in found if tag != "O"), strict=True):
                assert tag[2:] in entity.values()
        return np.mean(losses)

    write_pairs([(sentence.split(), tags) for sentence in sentences])
    return Kind(("experiment=token_classifier", *COLUMNS), "t.jsonl", in_its_library)


def embedder():
    def in_its_library(folder, rows):
        from sentence_transformers import SentenceTransformer

        model = SentenceTransformer(folder, device="cpu")
        queries, matches = model.encode_query([q for q, _ in ROWS]), model.encode_document([a for _, a in ROWS])
        np.testing.assert_allclose([row["vector"] for row in rows], queries, atol=2e-5)
        scores = 20 * model.similarity(queries, matches)
        return sum(functional.cross_entropy(scores[at : at + 2, at : at + 2], torch.arange(2)) for at in (0, 2)) / 2

    write_pairs(ROWS)
    prompts = ("data.query_prompt='query: '", "data.document_prompt='passage: '")
    return Kind(("experiment=embeddings", *COLUMNS, *prompts), "t.jsonl", in_its_library)


def image_classifier(library):
    photos = sorted(generated.photos("photos", [("train", 2), ("val", 1)]).glob("val/*/*"))
    labels = [photo.parent.name for photo in photos]

    def in_transformers(folder, rows):  # its resizing rounds in another way than Pillow's
        _classified("image-classification", folder, list(map(str, photos)), labels, rows, 5e-3)

    def in_timm(folder, rows):
        import timm
        from PIL import Image

        model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        logits = model(torch.stack([transform(Image.open(photo)) for photo in photos]))
        names = model.pretrained_cfg["label_names"]
        assert [row["class"] for row in rows] == [names[number] for number in logits.argmax(1)]
        return functional.cross_entropy(logits, torch.tensor(list(map(names.index, labels))))

    words = ("data=image_folder", "data.root=photos", f"model={library}", "optimizer=adamw")
    return Kind(words, "photos/val", in_timm if library == "timm" else in_transformers)
