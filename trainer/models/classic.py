"""Classic networks that torchvision does not have in this form."""

from torch import Tensor, nn

from trainer.config.schema import require, require_fraction
from trainer.errors import UserError

_IMAGENET_CLASSES = 1000


def _convolution(inputs: int, outputs: int, kernel: int, stride: int = 1, padding: int = 0) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, kernel, stride, padding, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    ]


def _require_side(name: str, input_shape: list[int] | None, least: int) -> int:
    """Refuse images that are too small for the model, and return the number of channels."""
    if input_shape and (len(input_shape) != 3 or min(input_shape[1:]) < least):
        raise UserError(
            f"model={name} needs images of at least {least} pixels a side, not {input_shape}. Raise data.size."
        )
    return input_shape[0] if input_shape else 3


class _PoolToSix(nn.Module):
    """Pools features to 6 by 6. If they already are, it skips the pooling, whose GPU kernel is not deterministic."""

    def forward(self, features: Tensor) -> Tensor:
        return features if features.shape[-2:] == (6, 6) else nn.functional.adaptive_avg_pool2d(features, 6)


class AlexNet(nn.Sequential):
    """Krizhevsky's one-tower AlexNet (2014), with BatchNorm after each convolution and hidden layer."""

    def __init__(self, num_classes: int | None, input_shape: list[int] | None, dropout: float = 0.5) -> None:
        require_fraction("model.dropout", dropout)
        channels = _require_side("alexnet", input_shape, 63)
        super().__init__(
            *_convolution(channels, 64, kernel=11, stride=4, padding=2),
            nn.MaxPool2d(3, 2),
            *_convolution(64, 192, kernel=5, padding=2),
            nn.MaxPool2d(3, 2),
            *_convolution(192, 384, kernel=3, padding=1),
            *_convolution(384, 256, kernel=3, padding=1),
            *_convolution(256, 256, kernel=3, padding=1),
            nn.MaxPool2d(3, 2),
            _PoolToSix(),
            nn.Flatten(),
            nn.Dropout(dropout),
            nn.Linear(256 * 6 * 6, 4096, bias=False),
            _AnyBatchNorm(4096),
            nn.ReLU(inplace=True),
            nn.Dropout(dropout),
            nn.Linear(4096, 4096, bias=False),
            _AnyBatchNorm(4096),
            nn.ReLU(inplace=True),
            nn.Linear(4096, num_classes or _IMAGENET_CLASSES),
        )


class _AnyBatchNorm(nn.BatchNorm1d):
    """Normalises a batch of one sample, which can end an epoch, with the running statistics."""

    def forward(self, features: Tensor) -> Tensor:
        if not self.training or len(features) > 1:
            return super().forward(features)
        return nn.functional.batch_norm(
            features, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
        )


class OverFeat(nn.Sequential):
    """The "fast" OverFeat network (Sermanet et al. 2014), made for 231 pixels."""

    preprocessing = {"size": 231, "resize": 256}  # noqa: RUF012

    def __init__(self, num_classes: int | None, input_shape: list[int] | None, dropout: float = 0.5) -> None:
        require_fraction("model.dropout", dropout)
        channels = _require_side("overfeat", input_shape, 71)
        super().__init__(
            nn.Conv2d(channels, 96, 11, 4),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(2),
            nn.Conv2d(96, 256, 5),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(2),
            nn.Conv2d(256, 512, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(512, 1024, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(1024, 1024, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(2),
            _PoolToSix(),
            nn.Flatten(),
            nn.Dropout(dropout),
            nn.Linear(1024 * 6 * 6, 3072),
            nn.ReLU(inplace=True),
            nn.Dropout(dropout),
            nn.Linear(3072, 4096),
            nn.ReLU(inplace=True),
            nn.Linear(4096, num_classes or _IMAGENET_CLASSES),
        )


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            *_convolution(inputs, outputs, kernel=3, stride=stride, padding=1),
            *_convolution(outputs, outputs, kernel=3, padding=1)[:2],
        )
        self.shortcut = nn.Identity() if stride == 1 else nn.Sequential(*_convolution(inputs, outputs, 1, stride)[:2])

    def forward(self, features: Tensor) -> Tensor:
        return (self.body(features) + self.shortcut(features)).relu_()


class CifarResNet(nn.Sequential):
    """The ResNet of He et al. (2016) for 32-pixel images, with projections where the size halves."""

    def __init__(self, num_classes: int | None, input_shape: list[int] | None, depth: int = 20) -> None:
        require(type(depth) is int and depth >= 8 and depth % 6 == 2, "model.depth", depth, "6n+2, such as 20 or 56")
        widths = [16] + [width for width in (16, 32, 64) for _ in range(depth // 6)]
        super().__init__(
            *_convolution(_require_side("cifar_resnet", input_shape, 8), 16, kernel=3, padding=1),
            *map(_Residual, widths, widths[1:]),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(64, num_classes or 10),
        )
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, nonlinearity="relu")
