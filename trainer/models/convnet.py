"""The small convolutional network of the MNIST recipes."""

from torch import Tensor, nn
from torch.nn import functional

from trainer.config.schema import require_fraction
from trainer.errors import UserError

_MNIST_SHAPE = [1, 28, 28]
_MNIST_CLASSES = 10


class ConvNet(nn.Module):
    """model=convnet: two convolutions and two linear layers, for small images."""

    def __init__(self, num_classes: int | None, input_shape: list[int] | None, dropout: float = 0.5) -> None:
        super().__init__()
        require_fraction("model.dropout", dropout)
        shape = input_shape or _MNIST_SHAPE
        if len(shape) != 3 or min(shape[1:]) < 16:
            raise UserError(
                f"model=convnet needs images of at least 16 by 16 pixels, not {shape}. Choose another model."
            )
        channels, height, width = shape
        self.conv1 = nn.Conv2d(channels, 10, 5)
        self.conv2 = nn.Conv2d(10, 20, 5)
        self.fc1 = nn.Linear(20 * ((height - 12) // 4) * ((width - 12) // 4), 50)
        self.fc2 = nn.Linear(50, num_classes or _MNIST_CLASSES)
        self.dropout = dropout

    def forward(self, images: Tensor) -> Tensor:
        x = functional.relu(functional.max_pool2d(self.conv1(images), 2))
        # Dropping whole channels gives the same result after pooling as before it, on a quarter of the values.
        x = functional.relu(functional.dropout2d(functional.max_pool2d(self.conv2(x), 2), self.dropout, self.training))
        x = functional.relu(self.fc1(x.flatten(1)))
        return self.fc2(functional.dropout(x, self.dropout, self.training))
