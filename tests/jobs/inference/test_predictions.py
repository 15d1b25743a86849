"""predict takes what training took, and gives a row for each input."""

import io
import json
import tarfile
from pathlib import Path

import hub_models
import numpy as np
import pytest
import torch
import transformers
from inprocess import here, unwatched
from PIL import Image
from test_tables import json_lines, parquet, saved
from torch import nn

import trainer
from trainer.data.unlabelled import UnlabelledRows
from trainer.errors import UserError
from trainer.images.decoder import centre_crop
from trainer.interfaces.model_io import output_rows
from trainer.protocols import DataInfo
from trainer.tasks.entities import entities, read_scheme
from trainer.tasks.token_classification import Sentence, Tags
from trainer.text.alignment import pieces_of_text

CPU = ["devices=cpu"]


@pytest.fixture(autouse=True)
def no_monitor():
    with unwatched():
        yield


@pytest.mark.parametrize(
    "make",
    [
        lambda: saved("t.csv", "text,note\ncat,a\n,\n\ndog,b\n\n"),
        lambda: saved("t.csv", "text\ncat\n\ndog\n\n"),
        lambda: json_lines("t.jsonl", [{"text": "cat"}, {}, {"text": "dog"}]),
        lambda: parquet("t.parquet", text=["cat", None, "dog"]),
    ],
)
def test_a_blank_row_keeps_its_place(make):
    rows = UnlabelledRows(make(), {"input": "text"}, DataInfo(tokenizer=hub_models.tokenizer()))
    assert [rows.row(index)["text"] for index in range(len(rows))] == ["cat", None, "dog"]


def shard(name, members):
    with tarfile.open(name, "w") as archive:
        for key, content in members.items():
            header = tarfile.TarInfo(key)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))


def test_a_cut_text_is_marked_and_a_shard_is_read_as_a_table_is():
    hub_models.bert()
    hub_models.write_csv("t.csv", hub_models.rows(30))
    columns = "data.input=text", "data.target=label", "data.max_length=6", "data.workers=0"
    here(
        "experiment=text_classifier", "model.name=bert", "data.train=t.csv", *columns, "train.max_steps=1", "run.dir=a"
    )
    texts = ["cat " * 4, "", "cat " * 5]
    hub_models.write_csv("new.csv", zip(texts), ("text",))
    here("run.dir=a", "command=predict", "input=new.csv", "output=out.csv")
    rows = hub_models.read_csv("out.csv")
    assert [(row["truncated"], bool(row["error"])) for row in rows] == [("", False), ("", True), ("True", False)]
    shard("new.tar", {"a.txt": texts[0].encode(), "b.txt": texts[2].encode()})
    here("run.dir=a", "command=predict", "input=new.tar", "output=out.jsonl")
    found = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert [(row["sample"], row.get("truncated")) for row in found] == [("new.tar, a", None), ("new.tar, b", True)]
    assert found[0]["probability"] == pytest.approx(float(rows[0]["probability"]), abs=1e-3)


def test_images_in_a_shard_get_the_classes_of_their_files():
    here("train.max_steps=1", "run.dir=a")
    Path("new").mkdir()
    for seed in range(3):
        Image.fromarray(np.random.RandomState(seed).randint(256, size=(28, 28), dtype=np.uint8)).save(f"new/{seed}.png")
    shard("new.tar", {path.name: path.read_bytes() for path in sorted(Path("new").iterdir())})
    of_files, of_shard = (trainer.predict("a", name, overrides=CPU) for name in ("new", "new.tar"))
    assert [row["top_k"] for row in of_shard] == [row["top_k"] for row in of_files] and len(of_files) == 3


class Coarse(nn.Conv2d):
    def forward(self, images):
        return {"out": super().forward(images)}


def test_a_segmenter_gives_masks_of_the_inputs_size_also_for_a_stream():
    torch.manual_seed(0)
    model, data = Coarse(3, 4, 2, 2), [(torch.randn(3, 6, 8), torch.randint(4, (6, 8))) for _ in range(5)]
    trainer.fit(model, data, overrides=[*CPU, "task=segmentation", "train.epochs=1", "run.dir=a"])
    logits = model(torch.stack([image for image, _ in data]))["out"]
    expected = nn.functional.interpolate(logits, (6, 8), mode="bilinear").argmax(1).tolist()

    def stream():
        yield from (image for image, _ in data)

    for inputs in (data, stream):
        rows = trainer.predict("a", inputs, overrides=[*CPU, "train.eval_batch_size=2"])
        assert [row["mask"] for row in rows] == expected


class Pictures(list):
    preprocessing = {"size": 8, "resize": 10, "mean": [0.5] * 3, "std": [0.5] * 3}  # noqa: RUF012


def test_a_segmenter_gives_each_image_file_a_mask_of_its_whole_size():
    model = Coarse(3, 3, 1, bias=False)
    model.weight.data = 9 * torch.eye(3)[:, :, None, None]  # the class is the strongest colour
    data = Pictures((torch.randn(3, 8, 8), torch.randint(3, (8, 8))) for _ in range(2))
    trainer.fit(model, data, overrides=[*CPU, "task=segmentation", "optimizer.lr=1e-9", "train.epochs=1", "run.dir=a"])
    expected = np.zeros((16, 48), np.uint8)
    expected[:, :12], expected[8:, 36:] = 1, 2  # a centre crop would have neither
    Path("photos/more").mkdir(parents=True)
    Image.fromarray(255 * np.eye(3, dtype=np.uint8)[expected]).save("photos/more/a.bmp")
    here("run.dir=a", "command=predict", "input=photos", "output=found.jsonl")
    mask = Path("found_masks/more/a.bmp.png")
    assert json.loads(Path("found.jsonl").read_text()) == {"path": "photos/more/a.bmp", "mask": str(mask.absolute())}
    assert np.array_equal(Image.open(mask), expected)
    assert trainer.predict("a", "photos", overrides=CPU)[0]["mask"] == expected.tolist()
    strip = np.zeros((8, 400), np.uint8)
    strip[:, :100] = 1
    Image.fromarray(255 * np.eye(3, dtype=np.uint8)[strip]).save("strip.png")
    assert trainer.predict("a", "strip.png", overrides=CPU)[0]["mask"] == strip.tolist()


class Summing:
    def __call__(self, model, batch, state):
        return model(batch["x"]).square().sum(), len(batch["x"])

    def read(self, path):
        return {"x": torch.from_numpy(np.fromfile(path, np.float32))} if "good" in path else open(f"{path}.gone")

    def infer(self, model, batch):
        return [{"twice": [2 * row]} for row in model(batch["x"])]


def test_a_task_of_ones_own_reads_files_and_calls_the_model():
    model, inputs = nn.Linear(2, 1), torch.randn(3, 2)
    trainer.fit(model, [{"x": row} for row in inputs], task=Summing(), overrides=[*CPU, "train.epochs=1", "run.dir=a"])
    Path("in").mkdir()
    for name, row in zip(("1-good", "2-bad", "3-good"), inputs, strict=True):
        row.numpy().tofile(f"in/{name}")
    first, bad, last = trainer.predict("a", "in", overrides=CPU)
    assert [first["twice"], last["twice"]] == pytest.approx((2 * model(inputs[::2, None])).detach().numpy())
    assert bad == {"path": "in/2-bad", "error": "No such file or directory"}


def test_a_detectors_and_other_named_outputs_become_rows():
    boxes = [{"boxes": torch.ones(1, 2)}, {"boxes": torch.ones(0, 2)}]
    assert output_rows(boxes, 2) == [{"boxes": [[1, 1]]}, {"boxes": []}]
    assert output_rows({"mean": torch.arange(2), "loss": torch.tensor(1)}, 2) == [{"mean": 0}, {"mean": 1}]


@pytest.mark.parametrize("shape", [(8, 8), (9, 11), (10, 13), (5, 7)])
def test_the_crop_is_that_of_transformers(shape):
    pixels = np.random.RandomState(0).randint(256, size=(*shape, 3), dtype=np.uint8)
    ours = centre_crop(pixels, {"size": 8, "mean": [0, 0, 0], "crop_rounding": "down"})
    theirs = transformers.image_transforms.center_crop(pixels, (8, 8), input_data_format="channels_last")
    assert np.array_equal(ours, theirs)


@pytest.mark.parametrize(
    "tags",
    [
        "B I I O B B",
        "B-X M-X E-X O S-X S-X",
        "B_X I_X L_X O U_X U_X",
        "b-x i-x i-x o b-x b-x",
        "X-B X-I X-I O X-B X-B",
        "B-X M-X E-X O W-X W-X",
        "I-X I-X E-X O E-X E-X",
    ],
)
def test_entities_are_whole_under_every_scheme(tags):
    found = entities(tags.split(), read_scheme(sorted(set(tags.split()))))
    assert [(start, stop) for _, start, stop in found] == [(0, 3), (4, 5), (5, 6)]


def test_unclear_tags_are_refused_and_parts_of_speech_are_no_entities():
    with pytest.raises(UserError, match="the tags C-X"):
        read_scheme(["O", "B-X", "C-X"])
    assert read_scheme(["NOUN", "VERB", "X", "S"]) == {}


def test_an_entity_has_its_place_and_no_punctuation_around_it():
    text = 'In  "New York", U.S. law'
    pieces = pieces_of_text(text)
    assert [text[start:stop] for start, stop, _ in pieces] == ["In", '"', "New", "York", '"', ",", "U.S.", "law"]
    tags = Tags(None, DataInfo(classes=["O", "B-X", "I-X"]), None)
    row = tags._row(Sentence(text, pieces, []), ["O", "O", "B-X", "I-X", "I-X", "I-X", "B-X", "O"])
    assert row["output"] == ["O", "B-X", "I-X", "B-X", "O"]
    assert [(each["text"], each["start"], each["end"]) for each in row["entities"]] == [
        ("New York", 5, 13),
        ("U.S.", 16, 20),
    ]


class Shifted(nn.Linear):
    def forward(self, x, shift=None):
        return super().forward(x) + (0 if shift is None else shift)


@pytest.mark.parametrize("has_shift", [True, False])
def test_a_samples_last_part_is_what_it_was_in_training(has_shift):
    model, x, second = Shifted(2, 1), torch.ones(2), torch.tensor([5.0])
    data = [(x, second, torch.zeros(1)) if has_shift else (x, second)] * 4
    trainer.fit(model, data, overrides=[*CPU, "task=regression", "train.epochs=1", "run.dir=a"])
    (row,) = trainer.predict("a", [(x, second)], overrides=CPU)
    assert row["value"] == pytest.approx(model(x).item() + 5 * has_shift, rel=1e-4)
