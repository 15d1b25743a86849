"""The image models, and the weights that they start from."""

import generated
import pytest
import safetensors.torch
import torch
import torchvision
from harness import checkpoint, solo
from test_images import SMALL

from trainer.interfaces.model import info_of
from trainer.models import classic, zoo
from trainer.protocols import DataInfo
from trainer.tasks.classification import Classification


@pytest.mark.parametrize(
    "name",
    [
        "alexnet",
        "vgg11",
        "googlenet",
        "inception_v3",
        "squeezenet1_1",
        "resnet18",
        "vit_b_32",
        "AlexNet",
        "OverFeat",
    ],
)
def test_models_have_the_datas_head_and_every_parameter_learns(name):
    # On the meta device, shapes and the graph are real and the arithmetic costs nothing.
    with torch.device("meta"):
        options = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
        shape = [3, 224, 224]
        model = (
            getattr(classic, name)(7, shape)
            if name[0].isupper()
            else zoo.torchvision_model(name, 7, shape, True, **options)
        )
        side = (info_of(model).preprocessing or {}).get("size", 224)
        batch, task = (
            (torch.zeros(2, 3, side, side), torch.zeros(2, dtype=torch.long)),
            Classification(DataInfo()),
        )
    task._classes.append(7)
    task(model, batch, None).loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert model.eval()(batch[0]).shape == (2, 7)


def test_pretrained_torchvision_weights_keep_their_body_and_bring_their_preprocessing(monkeypatch):
    published = torchvision.models.squeezenet1_1().state_dict()
    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", lambda *_, **__: published)
    model = zoo.torchvision_model("squeezenet1_1", 3, None, True, pretrained=True)
    assert (
        torch.equal(model.features[0].weight, published["features.0.weight"]) and model.classifier[1].out_channels == 3
    )
    steps = info_of(model).preprocessing
    assert (steps["size"], steps["resize"]) == (224, 256)


def test_weights_from_any_file_load_and_the_rest_is_named():
    generated.photos("photos")
    solo(*SMALL, "train.epochs=1", "run.dir=a").ok()
    state = checkpoint("a")["model"]
    wrapped = {f"module._orig_mod.{name}": value for name, value in state.items()}
    torch.save(
        {"state_dict": {**wrapped, "module._orig_mod.fc2.bias": torch.zeros(9), "extra": torch.zeros(1)}},
        "plain.pt",
    )
    safetensors.torch.save_file(wrapped, "safe.safetensors")
    for file in ("a/checkpoints/last.pt", "safe.safetensors", "plain.pt"):
        output = (
            solo(
                *SMALL,
                f"weights={file}",
                "seed=1",
                "optimizer.lr=0",
                "train.max_steps=1",
                f"run.dir=from-{file[:4]}",
            )
            .ok()
            .output
        )
        assert torch.equal(checkpoint(f"from-{file[:4]}")["model"]["conv2.weight"], state["conv2.weight"])
        assert ("fc2.bias is [9]" in output and "not in the model: extra" in output) == (file == "plain.pt")
    solo("experiment=linear", "weights=plain.pt").refused("do not fit")
