"""The two ways that PyTorch's users train a model."""

from collections.abc import Callable

import numpy as np
import torch
import torch_full_size
import torch_small
from torch.nn import functional as F
from workloads import WORKLOADS

TWINS = torch_small.TWINS | torch_full_size.TWINS


def best_device() -> str:
    """The GPU if there is one, with the settings that make it fastest."""
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")
    return "cuda" if torch.cuda.is_available() else "cpu"


def captured(step: Callable[[], object]) -> Callable[[], None]:
    """A function that replays `step` as a CUDA graph."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return lambda step=step: graph.replay()  # `step` keeps alive the tensors that the graph points at


def trainer(
    name: str, x: np.ndarray, y: np.ndarray, batch_size: int, policy: str, tuned: bool
) -> Callable[[int], float]:
    """Return a function that trains so many shuffled epochs and gives the last one's mean loss.

    The data stay on the device. `tuned` adds torch.compile and replays the whole step as a CUDA graph.
    """
    device = best_device()
    gpu, rate = device == "cuda", WORKLOADS[name].learning_rate
    model = TWINS[name]().to(device, memory_format=torch.channels_last_3d if x.ndim == 5 else torch.channels_last)
    inputs, labels = torch.from_numpy(x).to(device), torch.from_numpy(y).to(device).long()
    optimizer = torch.optim.Adam(model.parameters(), rate, fused=True, capturable=gpu)
    scaler = torch.amp.GradScaler(device, enabled=policy == "mixed_float16")
    half = torch.bfloat16 if policy == "mixed_bfloat16" else torch.float16
    rows = torch.arange(batch_size, device=device)
    total = torch.zeros((), device=device)

    def forward(batch: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        batch = batch / 255 if batch.dtype == torch.uint8 else batch
        with torch.autocast(device, half, enabled=policy != "float32"):
            logits = model(batch.movedim(-1, 1) if batch.ndim >= 4 else batch)
            return F.cross_entropy(logits.flatten(0, -2), target.flatten())

    loss_of = torch.compile(forward) if tuned else forward

    def step() -> None:
        optimizer.zero_grad()
        loss = loss_of(inputs[rows], labels[rows])
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        total.add_(loss.detach())

    run = captured(step) if tuned and gpu else step

    def epoch() -> float:
        total.zero_()
        batches = torch.randperm(len(x), device=device).split(batch_size)
        for batch in batches:
            rows.copy_(batch)
            run()
        return total.item() / len(batches)

    return lambda epochs: [epoch() for _ in range(epochs)][-1]
