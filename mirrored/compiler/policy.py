"""The ways in which a program can trade time for memory."""

from typing import NamedTuple


class Recomputation(NamedTuple):
    """Which activations the backward pass makes again."""

    share: float  # of the forward pass, from its start, whose activations are dropped
    products: bool  # whether the results of products are dropped too, or only what is cheap to make from them

    def __str__(self) -> str:
        if not self.products:
            return "elementwise activations"
        return "all activations" if self.share == 1 else f"the first {self.share:.0%} of the activations"


# From the cheapest to the one that saves the most.
RECOMPUTATIONS = (Recomputation(1, False), *(Recomputation(share, True) for share in (0.5, 0.75, 1)))


class MemoryPolicy(NamedTuple):
    """How a step saves memory. None of these choices changes a result, except for rounding."""

    shards_state: bool = False  # whether each replica keeps only its own part of the large variables
    chunks_logits: bool = False  # whether a large vocabulary's logits are made a few rows at a time
    recomputation: Recomputation | None = None
    local_sums: frozenset[int] = frozenset()  # the gradient accumulators, by slot, that stay whole beside sharded state


FASTEST = MemoryPolicy()
