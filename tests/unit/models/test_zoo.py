"""One model of each family through saving, loading and preprocessing."""

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image

from trainer.checkpoint.weights import Weights, load_weights
from trainer.config.schema import OptimizerConfig
from trainer.images.decoder import read_for_evaluation
from trainer.images.pixels import Normalizer
from trainer.interfaces.model import info_of
from trainer.models import zoo
from trainer.optim.groups import parameter_groups

TORCHVISION = (
    "alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet inception_v3 maxvit_t mnasnet0_5 "
    "mobilenet_v2 mobilenet_v3_small regnet_x_400mf resnet18 shufflenet_v2_x0_5 squeezenet1_0 swin_t swin_v2_t "
    "vgg11_bn vit_b_32"
)
TIMM = "test_resnet test_efficientnet test_convnext test_nfnet test_vit deit_tiny_distilled_patch16_224 levit_128s"


@pytest.mark.parametrize("name", [*TORCHVISION.split(), *TIMM.split()])
def test_weights_load_and_every_head_gets_the_heads_rate(name, monkeypatch):
    # Most of the time would go to drawing weights that nobody reads.
    for draw in ("trunc_normal_", "normal_", "kaiming_normal_", "kaiming_uniform_"):
        monkeypatch.setattr(torch.nn.init, draw, lambda tensor, *_, **__: tensor)
    model = (zoo.timm_model if name in TIMM.split() else zoo.torchvision_model)(name, 13, None, False)
    saved = {key: torch.ones((), dtype=value.dtype).expand(value.shape) for key, value in model.state_dict().items()}
    load_weights(model, Weights("saved", [], saved), whole=True)
    assert all(value.flatten()[-1] == 1 for value in model.state_dict().values())
    groups = parameter_groups(model, OptimizerConfig(head_lr=0.5))
    heads = {parameter for group in groups if group["lr"] == 0.5 for parameter in group["params"]}
    assert heads >= {parameter for parameter in model.parameters() if len(parameter) == 13} != set()


def test_pretrained_mnasnet_loads(monkeypatch):
    published = torchvision.models.mnasnet0_5().state_dict()
    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", lambda *_, **__: published)
    model = zoo.torchvision_model("mnasnet0_5", 3, None, True, pretrained=True)
    assert torch.equal(model.layers[0].weight, published["layers.0.weight"])


def test_every_kind_of_timm_preprocessing_gives_timms_pixels(monkeypatch):
    kinds = {}
    for name in timm.list_pretrained():
        config = timm.models.get_pretrained_cfg(name)
        is_square = config.input_size[1] == config.input_size[2]
        kinds[config.crop_mode, is_square, np.sign(config.crop_pct - 1), config.interpolation] = name
    assert len(kinds) > 8
    for size in ((90, 61), (50, 77)):
        Image.fromarray(np.random.RandomState(0).randint(256, size=(*size, 3), dtype=np.uint8)).save("photo.png")
        for name in kinds.values():
            model = torch.nn.Identity()
            model.pretrained_cfg = timm.models.get_pretrained_cfg(name).to_dict()
            monkeypatch.setattr(timm, "create_model", lambda *_, model=model, **__: model)
            steps = info_of(zoo.timm_model(name, 2, None, False, pretrained=True)).preprocessing
            ours = Normalizer(steps)([torch.tensor(read_for_evaluation("photo.png", steps))[None], None])[0][0]
            theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(Image.open("photo.png"))
            torch.testing.assert_close(ours, theirs, msg=name)
