"""The eight full-size models in PyTorch, as an expert writes them."""

import torch
from full_size import EFFICIENTNET_STAGES, TABLE_ROWS, TABLES, WORDS
from torch import Tensor, nn
from torch.nn import functional as F


def conv_bn(before: int, width: int, size: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(before, width, size, stride, size // 2, groups=groups, bias=False), nn.BatchNorm2d(width)]


def head(width: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000)]


class Sum(nn.Module):
    def __init__(self, body: list[nn.Module], skip: list[nn.Module]) -> None:
        super().__init__()
        self.body, self.skip = nn.Sequential(*body), nn.Sequential(*skip)

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x) + self.skip(x)


def resnet50() -> nn.Module:
    stack, before = [*conv_bn(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks, first_stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for block in range(blocks):
            stride = 1 if block else first_stride
            body = [*conv_bn(before, width, 1), nn.ReLU(), *conv_bn(width, width, 3, stride), nn.ReLU()]
            skip = [] if block else conv_bn(before, 4 * width, 1, stride)
            stack += [Sum([*body, *conv_bn(width, 4 * width, 1)], skip), nn.ReLU()]
            before = 4 * width
    return nn.Sequential(*stack, *head(before))


class Excite(nn.Module):
    def __init__(self, width: int, narrow: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(nn.Conv2d(width, narrow, 1), nn.SiLU(), nn.Conv2d(narrow, width, 1), nn.Sigmoid())

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x.mean((2, 3), keepdim=True))


def efficientnet() -> nn.Module:
    stack, before = [*conv_bn(3, 32, 3, 2), nn.SiLU()], 32
    for expansion, width, blocks, stride, size in EFFICIENTNET_STAGES:
        for block in range(blocks):
            wide = before * expansion
            body = [*conv_bn(before, wide, 1), nn.SiLU()] if expansion > 1 else []
            body += [*conv_bn(wide, wide, size, 1 if block else stride, wide), nn.SiLU(), Excite(wide, before // 4)]
            body += conv_bn(wide, width, 1)
            stack += [Sum(body, [])] if block else body
            before = width
    return nn.Sequential(*stack, *conv_bn(before, 1280, 1), nn.SiLU(), *head(1280))


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()

        def twice(before: int, width: int) -> nn.Module:
            parts = ((nn.Conv2d(n, width, 3, 1, 1), nn.GroupNorm(8, width), nn.SiLU()) for n in (before, width))
            return nn.Sequential(*(module for part in parts for module in part))

        widths = (64, 128, 256, 512)
        self.down = nn.ModuleList(twice(a, b) for a, b in zip((3, *widths), widths, strict=False))
        self.middle, self.out = twice(512, 1024), nn.Conv2d(64, 21, 1)
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[::-1])
        self.up = nn.ModuleList(twice(2 * width, width) for width in widths[::-1])

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for down in self.down:
            skips.append(down(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.middle(x)
        for grow, up in zip(self.grow, self.up, strict=True):
            x = up(torch.cat([grow(x), skips.pop()], 1))
        return self.out(x).permute(0, 2, 3, 1)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(768), nn.LayerNorm(768)
        self.qkv, self.out = nn.Linear(768, 2304), nn.Linear(768, 768)
        self.feed = nn.Sequential(nn.Linear(768, 3072), nn.GELU(), nn.Linear(3072, 768))

    def attend(self, x: Tensor, **options: object) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, 12, 64)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2).flatten(2))


class Transformer(nn.Module):
    def __init__(self, embed: nn.Module, length: int) -> None:
        super().__init__()
        self.embed, self.positions = embed, nn.Parameter(0.05 * torch.randn(length, 768))
        self.blocks, self.norm = nn.ModuleList(Block() for _ in range(12)), nn.LayerNorm(768)
        if isinstance(embed, nn.Embedding):
            nn.init.uniform_(embed.weight, -0.05, 0.05)

    def pre_norm_blocks(self, x: Tensor, causal: bool) -> Tensor:
        x = x + self.positions.to(x.dtype)
        for block in self.blocks:
            x = x + block.attend(block.norm1(x), is_causal=causal)
            x = x + block.feed(block.norm2(x))
        return self.norm(x)


def halved(x: Tensor) -> Tensor:
    """Keras keeps the residual stream in half precision, so the twins do too."""
    kind = x.device.type
    return x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x


class ViT(Transformer):
    def __init__(self) -> None:
        super().__init__(nn.Conv2d(3, 768, 16, 16), 196)
        self.head = nn.Linear(768, 1000)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.pre_norm_blocks(self.embed(images).flatten(2).transpose(1, 2), False).mean(1))


class GPT2(Transformer):
    def __init__(self) -> None:
        super().__init__(nn.Embedding(50_304, 768), 1024)  # rounded up for the tensor cores

    def forward(self, tokens: Tensor) -> Tensor:
        return F.linear(self.pre_norm_blocks(halved(self.embed(tokens)), True), self.embed.weight)


class Bert(Transformer):
    def __init__(self) -> None:
        super().__init__(nn.Embedding(WORDS, 768), 384)
        self.head = nn.Linear(768, 10)

    def forward(self, tokens: Tensor) -> Tensor:
        live = tokens != 0
        x = F.dropout(halved(self.norm(self.embed(tokens) + self.positions)), 0.1)
        for block in self.blocks:
            x = halved(block.norm1(x + F.dropout(block.attend(x, attn_mask=live[:, None, None], dropout_p=0.1), 0.1)))
            x = halved(block.norm2(x + F.dropout(block.feed(x), 0.1)))
        return self.head((x * live[..., None]).sum(1) / live.sum(1, keepdim=True))


class BiLSTM(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, 256), nn.Linear(512, 10)
        self.lstm = nn.LSTM(256, 256, 2, batch_first=True, bidirectional=True)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.embed(tokens))[0].mean(1))


class Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(TABLE_ROWS, 64) for _ in range(TABLES))
        hidden = [m for a, b in ((64 * TABLES, 1024), (1024, 512), (512, 256)) for m in (nn.Linear(a, b), nn.ReLU())]
        self.top = nn.Sequential(*hidden, nn.Linear(256, 10))

    def forward(self, ids: Tensor) -> Tensor:
        return self.top(torch.cat([table(ids[:, column]) for column, table in enumerate(self.tables)], 1))


TWINS = {
    "resnet50": resnet50,
    "efficientnet": efficientnet,
    "unet": UNet,
    "vit": ViT,
    "gpt2": GPT2,
    "bert": Bert,
    "bilstm": BiLSTM,
    "recommender": Recommender,
}
