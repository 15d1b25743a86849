"""Data and weights that a URL names, from moto's S3 server and from a web server on loopback."""

import functools
import json
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import chat_models
import pytest
from bucket import SECRET, Bucket
from generated import photos
from harness import CUSTOM, assert_same_weights, checkpoint, contents, in_turn, solo, summary
from promise_jobs import SHARDS, write_shards

IMAGES = (
    "data=image_folder",
    "data.size=16",
    "model=cifar_resnet",
    "train.batch_size=6",
    "train.epochs=1",
    "data.workers=1",
)
CHATS = ("experiment=sft", "model.name=base", "train.max_steps=2", "predict.tokens=2", "data.workers=0")


@pytest.fixture
def bucket(monkeypatch):
    with Bucket() as made:
        for name, value in made.environment.items():
            monkeypatch.setenv(name, value)
        yield made


def test_each_kind_of_data_is_fetched_once_and_trains_as_its_local_copy(bucket):
    photos("photos"), write_shards(), chat_models.saved(), chat_models.write("chats.jsonl", chat_models.chats(40))
    files = [*Path("photos").rglob("*.*"), *Path().glob("*.tar"), Path("chats.jsonl")]
    for path in files:
        bucket.put(str(path), path.read_bytes())
    shards = [*CUSTOM[:2], *(word for word in SHARDS.split() if "*" not in word), "train.epochs=1"]

    def jobs(place, name):
        yield [*IMAGES, f"data.root={place}photos", f"run.dir={name}-0"]
        yield [*shards, f"data.train='{place}train-{{0..2}}.tar'", f"data.val={place}val-*.tar", f"run.dir={name}-1"]
        yield [*CHATS, f"data.train={place}chats.jsonl", f"run.dir={name}-2"]

    further = ["run.dir=far-0", "command=evaluate"]
    in_turn(2, *jobs("", "near"), *jobs(f"{bucket.url}/", "far"), further).ok()
    for number in range(3):
        assert_same_weights(f"near-{number}", f"far-{number}")
    assert sorted(bucket.read) == sorted(map(str, files))
    assert not any(SECRET.encode() in content for content in contents(".").values())

    bucket.delete(str(next(Path("photos/val").rglob("*.*"))))
    solo(*further).ok()
    count = json.loads(Path("far-0/evaluation.json").read_text())["val"]["count"]
    assert count == summary("far-0")["val"]["count"] - 1
    solo(*CHATS, f"data.train={bucket.url}/chat.jsonl").refused("data.train", "nothing at", "chat.jsonl")
    bucket.is_down = True
    assert "the copy that was fetched before" in solo(*further).ok().output


def test_weights_come_from_a_bucket_sharded_or_not_and_from_the_web_without_their_token(bucket):
    sharded = ("distributed.strategy=fsdp", "distributed.blocks=[Linear]")
    in_turn(2, [*CUSTOM, *sharded, "run.dir=a"], [*CUSTOM, "run.dir=b"]).ok()
    for path in Path("a/checkpoints").rglob("*.pt"):
        bucket.put(str(path), path.read_bytes())
    handler = functools.partial(SimpleHTTPRequestHandler, directory=Path.cwd())
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        web = f"http://127.0.0.1:{server.server_port}/b/checkpoints/last.pt?token=made-up-token-1234"
        held = (*CUSTOM, "optimizer.lr=0", "train.max_steps=1")
        jobs = [f"weights={bucket.url}/a/checkpoints/last.pt", "run.dir=c"], [f"weights='{web}'", "run.dir=d"]
        signed_anew = f"weights='{web}5&expires=2'"
        further = ["run.dir=d", "train.max_steps=2"], ["run.dir=d", "train.max_steps=3", signed_anew]
        result = in_turn(2, *([*held, *job] for job in jobs), *further)
        server.shutdown()
    result.ok()
    assert_same_weights("a", "c"), assert_same_weights("b", "d")
    assert checkpoint("d")["step"] == 3 and "made-up-token" not in result.output
    leaks = [path for path, content in contents(".").items() if b"made-up-token" in content]
    assert leaks == [Path("jobs.json")]
