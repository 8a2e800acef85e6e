"""What workers tell each other at a barrier, and the errors for when that does not agree."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from mirrored.cluster.transport import named

FAILING, EXITING = "failing", "at the end of the script"


class Message(NamedTuple):
    """What one worker brings to a barrier: where it is, the facts that must agree, and a payload."""

    doing: str
    facts: dict[str, str]
    payload: Any


def digest(*parts: object) -> int:
    """A positive hash of the parts, which is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest()) + 1


def disagreement(messages: list[Message]) -> Exception | None:
    """The error to raise if a worker has failed, is at another barrier or has other facts, or else None."""
    for rank, message in enumerate(messages):
        if message.doing == FAILING:
            is_value_error, text = message.payload  # all see bad data, but one may be the first to look
            return (ValueError if is_value_error else RuntimeError)(f"Worker {rank} has failed:\n\n{text}")
    if len({message.doing for message in messages}) > 1:
        return RuntimeError(out_of_step(messages))
    for name in dict.fromkeys(name for message in messages for name in message.facts):
        values = [message.facts.get(name, "none") for message in messages]
        if len(set(values)) > 1:
            listed = "; ".join(f"{value} on {workers}" for value, workers in _grouped(values))
            return ValueError(
                f"The workers disagree on {name}: {listed}. Each must have the same model, the same arguments and all "
                "the data, from which it takes its own rows."
            )
    return None


def out_of_step(messages: list[Message]) -> str:
    places = "; ".join(f"{workers}: {doing}" for doing, workers in _grouped(message.doing for message in messages))
    return (
        f"The workers are out of step ({places}). All must make the same calls to `fit`, `evaluate` and `predict`. "
        "For one to run a model alone, put its call inside `with strategy.devices[0]:`."
    )


def _grouped(values: Iterable[str]) -> list[tuple[str, str]]:
    """Each value, and the workers that have it."""
    ranks = defaultdict(list)
    for rank, value in enumerate(values):
        ranks[value].append(rank)
    return [(value, named(holders)) for value, holders in ranks.items()]
