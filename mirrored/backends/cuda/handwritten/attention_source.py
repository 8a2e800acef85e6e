"""The source of an attention kernel, with only the code that one instruction's options need."""

from collections.abc import Sequence

from mirrored.backends.cuda.handwritten.attention_tiling import Role, Tiling
from mirrored.backends.cuda.launches import Target, source_of
from mirrored.compiler.program import Buffer, Instruction
from mirrored.graph.attention import RESERVE_PADDING


class Operands:
    """The buffers and sizes of an attention or of its gradient, by name."""

    def __init__(self, instruction: Instruction) -> None:
        self.attrs, self.is_gradient = instruction.attrs, instruction.op == "attention_grad"
        q, k, v, *rest = instruction.inputs
        if self.is_gradient:
            y, self.log_totals, dy, *rest = rest
            self.heads = [q, k, v, y, dy, *instruction.outputs[:3]]
            self.reserve = rest.pop() if rest and rest[-1].dtype == "int32" else None
        else:
            y, self.log_totals, *reserve = instruction.outputs
            self.heads, self.reserve = [q, k, v, y], next(iter(reserve), None)
        self.bias = rest.pop(0) if self.attrs.get("has_bias") else None
        self.bias_gradient = instruction.outputs[3] if self.attrs.get("of_bias") else None
        self.masks = [x for x in rest if x.dtype == "bool"]
        self.random = rest[len(self.masks) :]  # the key and the matrices' numbers, if there is dropout
        (self.batch, self.queries, self.query_heads, _), (_, self.keys, self.key_heads, _) = q.shape, k.shape

    @property
    def reach(self) -> int:
        """The greatest distance from a query to a key that it sees."""
        longest = max(self.queries, self.keys)
        return min(self.attrs.get("window", longest), longest) - 1

    @property
    def has_blind_looking_everywhere(self) -> bool:
        """Whether some query may have every key masked, and must then weigh all keys equally."""
        may_be_blind = bool(self.masks) or self.queries - self.keys > self.reach
        return may_be_blind and self.attrs["blind_looks_everywhere"]


def source(x: Operands, tiling: Tiling, recorder: Role | None, target: Target) -> str:
    """The kernel's source. `recorder` is the kernel that saves dropout's bits for the later ones, if any does."""
    (q, _, v), role, has_soft_cap = x.heads[:3], tiling.role, x.attrs.get("soft_cap") is not None
    sums_over_queries = x.bias_gradient and x.bias_gradient.shape[2] == 1
    flags = {
        "USES_WGMMA": tiling.uses_wgmma,
        "KEEPS_OWN": tiling.keeps_own,
        "IS_HALF": q.itemsize == 2,
        "IS_STRICT": q.itemsize == 4 and not target.tf32,
        "IS_ALIGNED": _are_aligned(x.heads),
        "OWNS_KEYS": role.owns_keys,
        "MAKES_DK": role in (Role.KEY_AND_VALUE_GRAD, Role.KEY_GRAD),
        "MAKES_DV": role in (Role.KEY_AND_VALUE_GRAD, Role.VALUE_GRAD),
        "CAUSAL": x.attrs["causal"],
        "WINDOWED": "window" in x.attrs,
        "BLIND_LOOKS_EVERYWHERE": x.has_blind_looking_everywhere,
        "HAS_BIAS": x.bias,
        "SUMS_BIAS_GRADIENT": x.bias_gradient and role.owns_keys == sums_over_queries,
        "HAS_SOFT_CAP": has_soft_cap,
        "SCALES_FIRST": x.bias or has_soft_cap or x.attrs["scale"] <= 0,
        "HAS_DROPOUT": x.random,
        "RECORDS": role is recorder,
        "REPLAYS": recorder not in (None, role) and tiling.fills_words,
        "RESERVE_IS_SCRATCH": recorder is Role.QUERY_GRAD,
    }
    return source_of(
        "elementwise.cuh",
        "mma.cuh",
        *["wgmma.cuh"] * tiling.uses_wgmma,
        "tiles.cuh",
        "attention.cuh",
        "attention_dropout.cuh",
        *["attention_grad.cuh"] * (role is not Role.RESULT),
        f"{role.kernel}.cu",
        T=q.dtype,
        Bias=x.bias.dtype if x.bias else "float32",
        KEY_SIZE=q.shape[3],
        VALUE_SIZE=v.shape[3],
        WIDTH=tiling.width,
        WARPS=tiling.warps,
        STEP=tiling.step,
        RESIDENT_BLOCKS=tiling.resident_blocks,
        STAGES=tiling.stages,
        MASKS=len(x.masks),
        RESERVE_PADDING=RESERVE_PADDING,
        **{name: int(bool(value)) for name, value in flags.items()},
    )


def _are_aligned(buffers: Sequence[Buffer]) -> bool:
    """Whether every head's row is made of whole, aligned chunks of 16 bytes."""
    counts = [(x.offset, *(n * x.itemsize for n in (x.shape[3], *x.strides[:3]))) for x in buffers]
    return all(count % 16 == 0 for row in counts for count in row) and all(x.strides[3] == 1 for x in buffers)
