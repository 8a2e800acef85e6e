"""The five small models and the 3-D U-Net in PyTorch."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F
from workloads import CLASSES, VOCABULARY


def convnet() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 32, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.5),
        nn.Linear(1600, CLASSES),
    )


def oversized() -> nn.Module:
    stack: list[nn.Module] = []
    previous = 1
    for size, widths in ((3, (4, 8, 16, 32, 64)), (2, (128, 256, 512, 1024, 2048))):
        for width in widths:
            stack += [nn.Conv2d(previous, width, size), nn.ReLU(), nn.BatchNorm2d(width)]
            previous = width
        stack += [nn.MaxPool2d(2), nn.BatchNorm2d(previous)]
    head = [nn.Flatten(), nn.Linear(8192, 4096), nn.ReLU(), nn.BatchNorm1d(4096), nn.Linear(4096, CLASSES)]
    return nn.Sequential(*stack, *head)


def mlp() -> nn.Module:
    hidden = [m for width in (784, 4096, 4096, 4096) for m in (nn.Linear(width, 4096), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(4096, CLASSES))


def conv_bn(previous: int, width: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(previous, width, size, stride, size // 2, bias=False), nn.BatchNorm2d(width))


class Residual(nn.Module):
    def __init__(self, previous: int, width: int) -> None:
        super().__init__()
        stride = 1 if width == previous else 2
        self.skip = nn.Identity() if stride == 1 else conv_bn(previous, width, 1, stride)
        self.body = nn.Sequential(conv_bn(previous, width, 3, stride), nn.ReLU(), conv_bn(width, width, 3))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.relu(self.body(x) + self.skip(x))


def resnet18() -> nn.Module:
    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    blocks = [Residual(a, b) for a, b in pairwise(widths)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, CLASSES)]
    return nn.Sequential(conv_bn(3, 64, 3), nn.ReLU(), *blocks, *head)


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(512), nn.LayerNorm(512)
        self.qkv, self.out = nn.Linear(512, 1536), nn.Linear(512, 512)
        self.feed = nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 8, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.feed(self.norm2(x))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 512)
        self.blocks = nn.Sequential(*(Encoder() for _ in range(4)))
        self.head = nn.Linear(512, CLASSES)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.embed(tokens)).mean(1))


def volume_block(previous: int, width: int) -> nn.Module:
    convs = (nn.Conv3d(channels, width, 3, padding=1, bias=False) for channels in (previous, width))
    return nn.Sequential(*(m for conv in convs for m in (conv, nn.BatchNorm3d(width), nn.ReLU())))


class UNet3D(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(volume_block(a, b) for a, b in pairwise((1, 32, 64, 128)))
        self.bottom, self.head = volume_block(128, 256), nn.Conv3d(32, CLASSES, 1)
        self.widen = nn.ModuleList(nn.ConvTranspose3d(2 * width, width, 2, 2) for width in (128, 64, 32))
        self.up = nn.ModuleList(volume_block(2 * width, width) for width in (128, 64, 32))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = F.max_pool3d(skips[-1], 2)
        x = self.bottom(x)
        for widen, block in zip(self.widen, self.up, strict=True):
            x = block(torch.cat([widen(x), skips.pop()], 1))
        return self.head(x).movedim(1, -1)


TWINS = {
    "convnet": convnet,
    "oversized": oversized,
    "mlp": mlp,
    "resnet18": resnet18,
    "transformer": Transformer,
    "unet3d": UNet3D,
}
