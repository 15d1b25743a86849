"""evaluate, predict, export, doctor and sweeps."""

import csv
import json
import shutil
import sys
from collections import Counter
from pathlib import Path

import generated
import pytest
import safetensors.torch
import torch
import torchvision
from harness import (
    CUSTOM,
    checkpoint,
    contents,
    failure,
    real_data,
    run,
    solo,
    summary,
    torchrun,
)
from PIL import Image

from trainer.models.convnet import ConvNet
from trainer.models.recurrent import RecurrentModel
from trainer.report import pictures

COLOURS = {"=cmd()": (30, 30, 220), "-ish <b>": (60, 60, 200), "red": (220, 30, 30)}
PRETRAINED = ("model=timm", "model.name=resnet18.a1_in1k", "model.pretrained=true")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    generated.photos(folder / "photos", (("train", 8), ("val", 7), ("test", 2)), COLOURS)
    small = ("data=image_folder", "data.root=photos", "data.size=24", "data.workers=0", "train.batch_size=4")
    solo(*small, "train.epochs=2", "optimizer.lr=0.002", "train.ema_decay=0.9", "run.dir=run", cwd=folder).ok()
    return folder / "run"


@pytest.fixture(scope="module")
def language_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("language")
    settings = (
        "experiment=ptb",
        f"data.root={generated.text(folder / 'text')}",
        "train.batch_size=2",
        "model.hidden_size=16",
    )
    solo(
        *settings,
        "model.embedding_size=8",
        "optimizer.lr=0.3",
        "train.precision=fp32",
        f"run.dir={folder}/run",
    ).ok()
    return folder / "run"


def rows_of(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def reference_logits(run_dir, paths):
    """From the checkpoint alone, with torchvision's transforms."""
    saved, steps = checkpoint(run_dir, "best.pt"), torchvision.transforms
    model, how = ConvNet(3, saved["info"]["input_shape"]).eval(), saved["info"]["preprocessing"]
    model.load_state_dict(saved["model"])
    prepare = steps.Compose(
        [
            steps.Resize(how["resize"]),
            steps.CenterCrop(how["size"]),
            steps.ToTensor(),
            steps.Normalize(how["mean"], how["std"]),
        ]
    )
    images = torch.stack([prepare(Image.open(path)) for path in paths])
    return images, model(images).detach()


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_evaluate_repeats_the_runs_figures_and_leaves_its_record(trained, ranks):
    before = contents(trained)
    # The summary's val is that of the last step, and its test is that of best.pt.
    for weights, split in (("best", "test"), ("last", "val")):
        overrides = (f"run.dir={trained}", "command=evaluate", f"weights={weights}", "output=out.json")
        (solo(*overrides) if ranks == 1 else torchrun(ranks, *overrides)).ok()
        assert json.loads(Path("out.json").read_text())[split] == pytest.approx(summary(trained)[split], rel=1e-6)
    assert sum(int(row["count"]) for row in rows_of("out-report/val-confusion.csv")) == 21
    assert contents(trained) == before


def test_evaluate_averaged_weights_and_other_data_with_a_report(trained):
    solo(f"run.dir={trained}", "command=evaluate", "weights=averaged", "evaluate.split=val", "output=mean.json").ok()
    assert json.loads(Path("mean.json").read_text())["val"] == pytest.approx(summary(trained)["val_averaged"], rel=1e-6)
    shutil.copytree(trained.parent / "photos/val", "other")
    shutil.move("other/=cmd()/0.jpg", "other/red/wrong.jpg")
    solo(f"run.dir={trained}", "command=evaluate", "data.root=other", "output=out.json").ok()
    paths, classes = sorted(Path("other").glob("*/*")), sorted(COLOURS)
    guesses = [classes[number] for number in reference_logits(trained, paths)[1].argmax(1)]
    pairs = Counter(zip((path.parent.name for path in paths), guesses, strict=True))
    assert {
        (r["true"].lstrip("'"), r["predicted"].lstrip("'")): int(r["count"])
        for r in rows_of("out-report/val-confusion.csv")
    } == pairs
    red = rows_of("out-report/val-classes.csv")[2]
    assert (float(red["recall"]), float(red["precision"])) == (
        pairs["red", "red"] / 8,
        pairs["red", "red"] / guesses.count("red"),
    )
    mistakes = rows_of("out-report/val-mistakes.csv")
    assert any(row["sample"].endswith("red/wrong.jpg") for row in mistakes)
    assert [row["probability"] for row in mistakes] == sorted((row["probability"] for row in mistakes), reverse=True)
    assert Image.open("out-report/val-mistakes.png").width > 100 < Image.open("out-report/val-confusion.png").width


def test_the_runs_own_photos_keep_their_held_out_part_when_they_move():
    generated.photos(".", [("photos", 10)])
    solo("data=image_folder", "data.root=photos", "data.size=16", "data.workers=0", "train.epochs=1", "run.dir=a").ok()
    shutil.move("photos", "moved")
    solo("run.dir=a", "command=evaluate", "data.root=moved").ok()
    assert json.loads(Path("a/evaluation.json").read_text())["val"]["count"] == 6
    solo("run.dir=a", "data.root=moved", "data.size=null").refused("data.size")


def test_a_confusion_matrix_of_1000_classes_stays_readable():
    counts = Counter(
        {(number, (number * 7 + step) % 1000): 1 + number % 5 for number in range(1000) for step in (0, 1)}
    )
    assert max(pictures.confusion(counts, [f"class {number}" * 9 for number in range(1000)]).size) < 1200


def test_predict_writes_one_row_per_input_in_the_same_order_on_any_ranks(trained):
    shutil.copytree(trained.parent / "photos/val", "@new")
    good = sorted(map(str, Path("@new").glob("*/*")))
    Path("@new/red/2 cut.jpg").write_bytes(Path(good[0]).read_bytes()[:700])
    Path("@new/notes.txt").write_text("no picture")
    predict = (f"run.dir={trained}", "command=predict", "predict.top_k=2")
    assert "skipped 1" in solo(*predict, "input=@new", "output=one.csv").ok().output
    torchrun(3, *predict, "input=@new", "output=three.csv", "data.workers=1").ok()
    solo(*predict, "input=@new/**/*.jpg", "output=deep/one.jsonl").ok()
    rows, lines = (
        rows_of("one.csv"),
        [json.loads(line) for line in Path("deep/one.jsonl").read_text().splitlines()],
    )
    assert [(row["path"], row["class"]) for row in rows_of("three.csv")] == [
        (row["path"], row["class"]) for row in rows
    ]
    assert [row["path"] for row in rows] == [f"'{path}" for path in sorted([*good, "@new/red/2 cut.jpg"])]
    assert not any(cell.startswith(("=", "+", "-", "@")) for row in rows for cell in row.values())
    assert [row["path"] for row in rows if row["error"]] == ["'@new/red/2 cut.jpg"]
    chances, numbers = reference_logits(trained, good)[1].softmax(1).topk(2)
    labelled = [line for line in lines if "error" not in line]
    assert [[guess["class"] for guess in line["top_k"]] for line in labelled] == [
        [sorted(COLOURS)[n] for n in top] for top in numbers
    ]
    assert [line["probability"] for line in labelled] == pytest.approx(chances[:, 0].tolist(), abs=1e-4)


def test_the_task_decides_what_a_prediction_is(trained):
    photo = trained.parent / "photos/test/red/0.jpg"
    expected = reference_logits(trained, [photo])[1][0].tolist()
    for task, column in (
        (["task=regression"], "value"),
        (["task=custom", "task._target_=planted.uneven_task"], "output"),
    ):
        solo(f"run.dir={trained}", "command=predict", f"input={photo}", "output=out.csv", *task).ok()
        (row,) = rows_of("out.csv")
        assert [float(row[f"{column}_{number}"]) for number in (1, 2, 3)] == pytest.approx(expected, abs=1e-4)


def test_a_pretrained_model_needs_no_run_and_agrees_with_timm():
    import timm

    photos = Path("photos").absolute()
    for kind in ("ants", "bees"):
        (photos / kind).mkdir(parents=True)
        for photo in sorted(real_data("hymenoptera").glob(f"val/{kind}/*"))[:20]:
            shutil.copy(photo, photos / kind)
    try:
        model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    except OSError:
        pytest.skip("the weights of resnet18.a1_in1k cannot be downloaded")
    solo(*PRETRAINED, "command=predict", f"input={photos}", "output=out.csv").ok()
    rows, labels = rows_of("out.csv"), timm.data.ImageNetInfo()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        numbers = [int(model(prepare(Image.open(row["path"]).convert("RGB"))[None]).argmax()) for row in rows]
    assert len(rows) == 40
    assert [row["class"] for row in rows] == [labels.index_to_description(number).split(",")[0] for number in numbers]
    Path("only/val").mkdir(parents=True)
    Path("only/val/n02206856").symlink_to(photos / "bees")
    solo(*PRETRAINED, "command=evaluate", "data=image_folder", "data.root=only", "data.workers=0").ok()
    bees = [row["class"] == "bee" for row in rows if "/bees/" in row["path"]]
    assert json.loads(Path("evaluation.json").read_text())["val"]["accuracy"] == sum(bees) / len(bees)


def test_a_language_model_continues_a_prompt(language_run):
    def continued(*overrides):
        solo(f"run.dir={language_run}", "command=predict", "input=the café", "output=out.txt", *overrides).ok()
        return Path("out.txt").read_text()

    assert continued("predict.temperature=0").startswith("the café sat ")
    assert continued("seed=1") == continued("seed=1") != continued("seed=2")


WITHOUT_THE_PACKAGE = """
import json, sys
sys.modules["trainer"] = None
import onnxruntime, torch
images, expected = torch.load("expected.pt")
extra = {"ddp_trainer.json": ""}
program = torch.export.load("model.pt2", extra_files=extra).module()
session = onnxruntime.InferenceSession("model.onnx")
for count in (1, len(images)):
    torch.testing.assert_close(program(images[:count]), expected[:count])
    torch.testing.assert_close(torch.tensor(session.run(None, {"input": images[:count].numpy()})[0]), expected[:count])
assert json.loads(extra["ddp_trainer.json"]) == json.loads(session.get_modelmeta().custom_metadata_map["ddp_trainer"])
print(json.loads(extra["ddp_trainer.json"])["classes"])
"""


def test_exports_load_without_this_package(trained):
    for extension in ("onnx", "safetensors"):
        solo(f"run.dir={trained}", "command=export", f"output=model.{extension}").ok()
    torchrun(2, f"run.dir={trained}", "command=export", "output=model.pt2").ok()
    torch.save(reference_logits(trained, sorted((trained.parent / "photos/val").glob("*/*"))), "expected.pt")
    assert str(sorted(COLOURS)) in run([sys.executable, "-c", WITHOUT_THE_PACKAGE]).ok().output
    best = checkpoint(trained, "best.pt")
    torch.testing.assert_close(safetensors.torch.load_file("model.safetensors"), dict(best["model"]), rtol=0, atol=0)
    assert json.loads(Path("model.onnx.json").read_text()) == best["info"]
    solo("command=predict", "weights=model.safetensors", f"input={trained.parent}/photos/test/red/0.jpg").ok()
    assert len(rows_of("predictions.csv")) == 1


def test_a_language_model_is_exported_as_one_step(language_run):
    for extension in ("pt2", "onnx"):
        solo(f"run.dir={language_run}", "command=export", f"output=model.{extension}").ok()
    saved, step = checkpoint(language_run, "best.pt"), torch.export.load("model.pt2").module()
    model = RecurrentModel(len(saved["info"]["vocabulary"]), embedding_size=8, hidden_size=16)
    model.load_state_dict(saved["model"])
    tokens, state = torch.tensor([[0, 2, 4]] * 3), torch.zeros(3, 32)
    for token in tokens.split(1, dim=1):
        logits, state = step(token, state)
    torch.testing.assert_close(logits[:, 0], model(tokens)[0][:, -1])


def test_an_export_that_differs_or_fails_leaves_the_old_file():
    Path("random_net.py").write_text(
        "import random, planted\nclass Net(planted.Net):\n"
        "    def forward(self, x): return super().forward(x) * random.random()"
    )
    solo(*CUSTOM, "model._target_=random_net.Net", "run.dir=a").ok()
    Path("model.pt2").write_text("old")
    solo("run.dir=a", "command=export", "output=model.pt2").refused("differs")
    Path("onnxscript.py").write_text("raise ModuleNotFoundError(name='onnxscript')")
    run([sys.executable, "-m", "trainer", "run.dir=a", "command=export", "output=model.onnx"]).refused("onnx extra")
    assert Path("model.pt2").read_text() == "old" and len(list(Path().glob("*model*"))) == 1


@pytest.mark.parametrize(
    ("overrides", "word"),
    [
        (["command=evaluate", "run.dir=empty"], "no run"),
        (["command=evaluate", "run.dir=null"], "needs weights"),
        (["command=evaluate", "run.dir=begun"], "no checkpoint yet"),
        (["command=evaluate", "model=cifar_resnet"], "do not fit"),
        (["command=evaluate", "output=/proc/out.json"], "cannot write"),
        (
            [
                "command=evaluate",
                "run.dir=begun",
                "weights=RUN/checkpoints/last.pt",
                "output=begun/summary.json",
            ],
            "overwrite",
        ),
        (["command=predict", "input=empty"], "holds no images"),
        (["command=predict", "input=*.jpg"], "matches no file"),
        (["command=predict"], "input="),
        (["command=predict", "input=empty", "output=out.xlsx"], "extension"),
        (["command=export", "output=model.pt"], ".pt2?"),
        (["command=export"], "output="),
    ],
)
def test_bad_input_is_refused(trained, overrides, word):
    Path("empty").mkdir()
    shutil.copytree(trained, "begun", ignore=shutil.ignore_patterns("*.pt"))
    before = contents(trained)
    solo(f"run.dir={trained}", *(override.replace("RUN", str(trained)) for override in overrides)).refused(word)
    assert contents(trained) == before


def test_a_sweep_ranks_its_jobs_outlives_a_divergence_and_continues():
    sweep = ("--multirun", "experiment=linear", "optimizer.lr=1e30,0.01,0.3", "seed=1,2", "run.dir=s")
    torchrun(2, *sweep).ok()
    rows = rows_of("s/sweep.csv")
    assert [(row["optimizer.lr"], row["status"]) for row in rows[::2]] == [
        ("0.3", "finished"),
        ("0.01", "finished"),
        ("1e+30", "diverged"),
    ]
    assert all(float(row["val/loss"]) == summary(f"s/{row['folder']}")["val"]["loss"] for row in rows[:4])
    assert failure("s/optimizer.lr=1e+30,seed=1")["kind"] == "diverged"
    best, _, diverged = rows_of("s/seeds.csv")
    losses = torch.tensor([summary(f"s/optimizer.lr=0.3,seed={seed}")["val"]["loss"] for seed in (1, 2)], dtype=float)
    expected = [losses.mean().item(), losses.std().item()]
    assert (best["optimizer.lr"], best["finished"], diverged["finished"]) == ("0.3", "2 of 2", "0 of 2")
    assert [float(best[f"val/loss {part}"]) for part in ("mean", "std")] == pytest.approx(expected)
    finished = contents("s/optimizer.lr=0.3,seed=1")
    unfinished = Path("s/optimizer.lr=0.01,seed=2")
    (unfinished / "summary.json").write_text('{"status": "running"}')
    for name in ("step-80.pt", "last.pt", "best.pt"):
        (unfinished / "checkpoints" / name).unlink()
    output = solo(*sweep).ok().output
    assert output.count("already finished") == 3 and "continuing from step 64" in output
    assert contents("s/optimizer.lr=0.3,seed=1") == finished and summary(unfinished)["status"] == "finished"


def checks():
    return {check["name"]: check["status"] for check in json.loads(Path("doctor.json").read_text())["checks"]}


def test_the_doctor_passes_a_healthy_job_and_leaves_nothing():
    output = torchrun(3, "command=doctor", "output=doctor.json", probe=True).ok().output
    machine = ("versions", "devices", "link probe", "link 0-1", "link 0-2", "link 1-2", "IOMMU", "PCIe ACS")
    job = ("fast paths", "data", "one step", "/dev/shm", "disk space", "save and reload", "plain", "plain, step 1")
    assert checks() == dict.fromkeys((*machine, *job), "pass")
    assert output.count("bandwidth") == 3 and [path.name for path in Path().iterdir()] == ["doctor.json"]


@pytest.mark.parametrize(
    ("overrides", "name"),
    [
        (["data=text", "data.root=nowhere"], "data"),
        ([*CUSTOM, "+model.spare=true"], "one step"),
        (["model=linear"], "one step"),
        (["run.dir=/proc/a"], "save and reload"),
    ],
)
def test_the_doctor_fails_when_a_check_fails(overrides, name):
    assert solo("command=doctor", "output=doctor.json", *overrides).code == 1 and checks()[name] == "fail"


def test_the_doctor_names_a_faulty_link():
    result = torchrun(
        2, "command=doctor", "output=doctor.json", module="sabotaged", env={"SABOTAGE": "link-corrupts:1"}
    )
    assert result.code != 0 and checks()["link probe"] == "fail" and "verdict" not in result.output
