"""The peer of generation.py: one token's work is a CUDA graph, which the host replays without waiting."""

from functools import cache

import torch
from generation import BLOCKS, HEADS, WIDTH, WORDS
from torch import Tensor, nn
from torch.nn import functional as F


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.project, self.merge = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.expand, self.contract = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor, stored: Tensor, at: Tensor, bias: Tensor) -> Tensor:
        """`stored` is (2, batch, heads, length, size): the keys and the values."""
        parts = self.project(self.norms[0](x)).view(len(x), 3, HEADS, 1, -1).transpose(0, 1)
        stored.index_copy_(3, at, parts[1:])
        x = x + self.merge(F.scaled_dot_product_attention(parts[0], *stored, attn_mask=bias).reshape(x.shape))
        return x + self.contract(F.gelu(self.expand(self.norms[1](x)), approximate="tanh"))


class GPT2(nn.Module):
    def __init__(self, length: int) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(WORDS, WIDTH), nn.Embedding(length, WIDTH)
        self.blocks, self.norm = nn.ModuleList(Block() for _ in range(BLOCKS)), nn.LayerNorm(WIDTH)
        self.register_buffer("places", torch.arange(length).view(1, 1, 1, -1))
        for table in (self.words, self.positions):
            nn.init.uniform_(table.weight, -0.05, 0.05)

    def forward(self, tokens: Tensor, caches: Tensor, at: Tensor) -> Tensor:
        x = self.words(tokens) + self.positions(at)
        bias = torch.where(self.places <= at, 0.0, -torch.inf).to(x.dtype)
        for block, stored in zip(self.blocks, caches, strict=True):
            x = block(x, stored, at, bias)
        return F.linear(self.norm(x), self.words.weight)


def sampler(length: int):
    """A function from each row's first token to all its tokens."""
    with torch.device("cuda"):
        model = GPT2(length).half().requires_grad_(False)

    @cache
    def captured(rows: int):
        caches = torch.zeros(BLOCKS, 2, rows, HEADS, length, WIDTH // HEADS, dtype=torch.half, device="cuda")
        at, token, tokens = (torch.zeros(shape, dtype=torch.long, device="cuda") for shape in (1, rows, (rows, length)))

        def step() -> None:
            chances = model(token, caches, at).softmax(-1, dtype=torch.float32)
            token.copy_((chances / torch.empty_like(chances).exponential_()).argmax(-1))  # needs no wait for the host
            tokens.index_copy_(1, at, token[:, None])
            at.add_(1)

        step()  # loads the kernels
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        return graph, at, token, tokens, caches

    def sample(first):
        graph, at, token, tokens, _ = captured(len(first))
        at.zero_()
        token.copy_(torch.from_numpy(first))
        for _ in range(length):
            graph.replay()
        return tokens.cpu().numpy()

    return sample
