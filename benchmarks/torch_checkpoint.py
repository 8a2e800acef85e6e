"""GPT-2 in PyTorch, in bfloat16 with fused Adam, with and without `torch.utils.checkpoint` around each block."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch_full_size import GPT2, Block, halved
from torch_trainer import best_device

STEPS = 10


def run_block(block: Block, x: Tensor) -> Tensor:
    x = x + block.attend(block.norm1(x), is_causal=True)
    return x + block.feed(block.norm2(x))


def measure(ids: np.ndarray, checkpoints: bool, seconds: Callable[[Callable[[], object]], float]) -> tuple[float, int]:
    """The seconds that a step takes, and the most bytes that it holds beside the weights and Adam's state."""
    device = best_device()
    model, tokens = GPT2().to(device), torch.from_numpy(ids).to(device).long()
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True)

    def train(steps: int) -> None:
        for _ in range(steps):
            with torch.autocast(device, torch.bfloat16):
                x = halved(model.embed(tokens) + model.positions)
                for block in model.blocks:
                    x = checkpoint(run_block, block, x, use_reentrant=False) if checkpoints else run_block(block, x)
                loss = F.cross_entropy(F.linear(model.norm(x), model.embed.weight).flatten(0, 1), tokens.flatten())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()

    train(3)
    state = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return seconds(lambda: train(STEPS)) / STEPS, torch.cuda.max_memory_allocated() - state
