"""What a real TensorBoard server makes of our event files."""

import io
import json
import re
import sys
import urllib.parse
import urllib.request
from pathlib import Path

import generated
from harness import Job, metrics, solo, summary
from PIL import Image

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def test_tensorboard_serves_scalars_images_text_and_hparams():
    extras = ("log.histograms=true", "log.profile_steps=[2,3]")
    solo("--multirun", "optimizer.lr=0.01,0.001", "train.max_steps=12", *extras, "run.dir=logs/s").ok()
    Path("logs/text").mkdir()
    (generated.text("text") / "train.txt").write_text("**bold** <script> `a` [x](y)\n" * 200)
    solo("experiment=ptb", "data.root=text", "train.max_steps=3", "run.dir=logs/text").ok()
    first = "s/optimizer.lr=0.01"
    assert "aten::convolution" in Path("logs", first, "profile/rank-0.json").read_text()
    with Job(
        [
            sys.executable,
            "-m",
            "tensorboard.main",
            "--logdir=logs",
            "--host=127.0.0.1",
            "--port=0",
            "--load_fast=false",
        ]
    ) as server:
        server.wait_for(lambda: re.search(r"http://127.0.0.1:\d+/", server.output))
        address = re.search(r"http://127.0.0.1:\d+/", server.output)[0]

        def fetch(path, body=None, **query):
            request = urllib.request.Request(
                f"{address}data/{path}?{urllib.parse.urlencode(query)}",
                body and json.dumps(body).encode(),
                {"Content-Type": "text/plain"},
            )
            with OPENER.open(request, timeout=20) as response:
                return response.read()

        def get(path, body=None, **query):
            return json.loads(fetch(path, body, **query))

        server.wait_for(lambda: sum("test/loss" in tags for tags in get("plugin/scalars/tags").values()) == 3)
        assert sorted(get("runs")) == [
            "s/optimizer.lr=0.001/tensorboard",
            f"{first}/tensorboard",
            "text/tensorboard",
        ]
        run = f"{first}/tensorboard"
        points = get("plugin/scalars/scalars", run=run, tag="train/loss")
        assert [(step, round(value, 4)) for _, step, value in points] == [
            (row["step"], round(row["train/loss"], 4)) for row in metrics(f"logs/{first}")
        ]
        (image,) = get("plugin/images/images", run=run, tag="train/inputs")
        assert (
            Image.open(
                io.BytesIO(fetch("plugin/images/individualImage", **dict(urllib.parse.parse_qsl(image["query"]))))
            ).width
            > 800
        )
        assert {"weights/fc1.weight", "gradients/fc1.weight"} <= get("plugin/histograms/tags")[run].keys()
        assert "^train/loss$" in json.dumps(get("plugin/custom_scalars/layout"))
        assert "batch_size: 64" in get("plugin/text/text", run=run, tag="config/text_summary")[0]["text"]
        sample = get("plugin/text/text", run="text/tensorboard", tag="sample/text_summary")[-1]["text"]
        assert all(word in sample for word in ("**bold**", "&lt;script&gt;", "[x](y)")) and "<strong>" not in sample
        body = {
            "experimentName": "",
            "allowedStatuses": ["STATUS_UNKNOWN", "STATUS_SUCCESS"],
            "sliceSize": 10,
        }
        groups = {group["name"]: group for group in get("plugin/hparams/session_groups", body)["sessionGroups"]}
        assert groups[run]["hparams"]["optimizer.lr"] == 0.01 and len(groups) == 3
        values = {value["name"]["tag"]: value["value"] for value in groups[run]["metricValues"]}
        assert abs(values["val/loss"] - summary(f"logs/{first}")["val"]["loss"]) < 1e-6
