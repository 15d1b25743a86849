"""experiment=speech, against plain passes, transformers' pipeline and jiwer."""

import csv
import io
from pathlib import Path

import chat_models
import datasets
import jiwer
import numpy as np
import one_step
import pytest
import soundfile
import speech_models as hearing
import transformers
from harness import metrics, summary
from inprocess import here

import trainer
from trainer.audio.decoder import checked_length, decode
from trainer.errors import UserError
from trainer.formats.media import FileBytes
from trainer.protocols import DataInfo, UnreadableSample
from trainer.tasks.speech import SpeechToText

SPEECH = ("experiment=speech", "model.name=base", "data.train=t.jsonl", "data.source_language=de", "predict.tokens=6")
SHORT = (*SPEECH, "train.precision=fp32", "train.epochs=1")


def test_a_step_is_a_plain_one_from_paths_and_from_bytes():
    model, processor = hearing.saved()
    rows = hearing.clips(7)
    chat_models.write("t.jsonl", rows)
    start = one_step.weights_of(model)
    loss = model(**hearing.by_hand(processor, rows)).loss
    loss.backward()
    expected = {
        **start,
        **{n: (p - p.grad).detach() for n, p in model.named_parameters(remove_duplicate=False) if p.requires_grad},
    }
    held = [{**row, "audio": {"bytes": Path(row["audio"]).read_bytes(), "path": "x.wav"}} for row in rows]
    datasets.Dataset.from_list(held).to_parquet("t.parquet")
    for table in ("t.jsonl", "t.parquet"):
        words = ("experiment=speech", "data.source_language=German", "train.micro_batch_size=3", f"data.train={table}")
        one_step.assert_same_gradient(one_step.ours(*words, folder=table[2:]), expected, start)
        assert metrics(table[2:])[0]["train/loss"] == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize(("kind", "rate"), [("WAV", 8000), ("FLAC", 44100), ("MP3", 48000), ("OGG", 22050)])
def test_any_format_and_rate_give_the_same_tone_and_a_cut_file_is_refused(kind, rate):
    stereo = np.stack([2 * hearing.tone(440, 2, rate) * 0.9, np.zeros(2 * rate)], 1)
    written = io.BytesIO()
    soundfile.write(written, stereo, rate, format=kind)
    content = written.getvalue()
    assert checked_length(FileBytes("clip", content)) == (2 * rate, rate)
    wave = decode(FileBytes("clip", content), hearing.RATE)
    assert np.abs(wave - 0.9 * hearing.tone(440, 2))[500:-500].max() < 0.05
    with pytest.raises(UnreadableSample, match="clip: it"):
        checked_length(FileBytes("clip", content[: len(content) * 3 // 4]))


def test_a_clip_beyond_the_models_limit_is_left_out_and_named(capsys):
    model, processor = hearing.saved()
    rows = hearing.clips(6)
    soundfile.write("long.flac", hearing.tone(440, 1.01, 8000), 8000)
    chat_models.write("t.jsonl", [{"audio": "long.flac", "text": "a"}, {**rows[0], "text": "b" * 61}, *rows[1:]])
    with pytest.raises(UserError, match=r"2 are beyond the model's 1 seconds or 64 tokens .*row 1; t.jsonl, row 2"):
        here(*SHORT, "data.max_skipped=0", "data.val_fraction=0", "run.dir=a")
    here(*SHORT, "data.val_fraction=0", "run.dir=a")
    assert metrics("a")[0]["train/loss"] == pytest.approx(
        model(**hearing.by_hand(processor, rows[1:])).loss.item(), 1e-5
    )


@pytest.mark.parametrize("more", [(), ("model.lora_rank=2", "task.beams=1")])
def test_the_logged_rate_predict_and_the_exports_pipeline_agree(more):
    hearing.saved()
    chat_models.write("t.jsonl", hearing.clips(8))
    rows = hearing.clips(5, seed=1)
    chat_models.write("v.jsonl", rows)
    here(*SHORT, *more, "data.val=v.jsonl", "optimizer.lr=0.01", "task.normalize=false", "run.dir=a")
    here("run.dir=a", "command=export", "output=out")
    pipeline = transformers.pipeline("automatic-speech-recognition", "out")
    expected = [pipeline(soundfile.read(row["audio"], dtype="float32")[0])["text"].strip() for row in rows]
    references = [row["text"] for row in rows]
    outputs = [" ".join(text.split()) for text in expected]
    assert summary("a")["val"]["wer"] == jiwer.wer(references, outputs)
    assert summary("a")["val"]["cer"] == jiwer.cer(references, outputs)
    assert [row["output"] for row in trainer.predict("a", "v.jsonl", overrides=["devices=cpu"])] == expected
    for given, count in (([row["audio"] for row in rows], 5), (rows[0]["audio"], 1)):
        assert [row["output"] for row in trainer.predict("a", given, overrides=["devices=cpu"])] == expected[:count]
    for words, cause in (((), "needs input="), (["input=clips/9-*"], "matches no clip")):
        with pytest.raises(UserError, match=cause):
            here("run.dir=a", "command=predict", *words)
    Path("clips/1-notes.pdf").write_text("no clip")
    Path("clips/1-9.mp3").write_text("no sound")
    here("run.dir=a", "command=predict", "input=clips/1-*")
    with open("a/predictions.csv", newline="") as file:
        *found, bad = csv.DictReader(file)
    assert [(row["path"], row["output"].lstrip("'")) for row in found] == [
        (row["audio"], text.lstrip("'")) for row, text in zip(rows, expected, strict=True)
    ]
    assert "damaged" in bad["error"]
    assert all("output" in row for row in trainer.predict("a", "v.jsonl", overrides=["train.precision=bf16"]))


def test_the_rate_is_over_all_words_in_lower_case_and_without_punctuation():
    texts = {"references": ["Hello, World!", "It's one two three."], "outputs": ["hello word", "its one  two three"]}
    assert SpeechToText(DataInfo()).summarize({}, texts)["wer"] == 1 / 6


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("data.source_language=null", "must be told which is spoken"),
        ("data.source_language=germna", "Did you mean german"),
        ("data.target_language=fr", "translates only into en"),
    ],
)
def test_the_language_must_be_one_of_the_models(more, words):
    hearing.saved()
    chat_models.write("t.jsonl", hearing.clips(2))
    with pytest.raises(UserError, match=words):
        here(*SHORT, more, "run.dir=a")


def test_the_preview_shows_the_language_and_the_task(capsys):
    hearing.saved()
    chat_models.write("t.jsonl", [{**hearing.clips(1)[0], "text": "a <|en|>"}])
    here(*SHORT, "data.target_language=en", "command=preview")
    shown = capsys.readouterr().out
    assert "13 scored" in shown  # the tag within the text is six characters
    assert "⟦<|de|><|translate|><|notimestamps|> a <|en|><|endoftext|>⟧" in shown
