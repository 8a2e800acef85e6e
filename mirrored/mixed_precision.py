"""Which floating-point types layers compute in."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mirrored.omitted import explain_omitted

__all__ = ["DTypePolicy", "Policy", "dtype_policy", "global_policy", "set_dtype_policy", "set_global_policy"]

_NAMES = ("float32", "mixed_float16", "mixed_bfloat16", "float64")


@dataclass(frozen=True)
class Policy:
    """The dtypes that a layer computes in and stores its weights in.

    `name` is "float32", "float64", "mixed_float16" or "mixed_bfloat16". The mixed policies compute in half precision
    and keep the weights in float32.
    """

    name: str = "float32"

    def __post_init__(self) -> None:
        if self.name not in _NAMES:
            hint = f" For half precision, use 'mixed_{self.name}'." if f"mixed_{self.name}" in _NAMES else ""
            raise ValueError(f"A policy must be one of {', '.join(_NAMES)}, but got {self.name!r}.{hint}")

    @property
    def compute_dtype(self) -> str:
        """The dtype of a layer's computations and outputs."""
        return self.name.removeprefix("mixed_")

    @property
    def variable_dtype(self) -> str:
        """The dtype of a layer's weights."""
        return "float32" if self.name.startswith("mixed_") else self.name


_global = Policy()


def policy_name(policy: Any) -> str | None:
    """The name in a policy, a dtype or Keras's config for one."""
    if isinstance(policy, dict):
        policy = policy.get("config", policy).get("name")
    if isinstance(policy, Policy):
        return policy.name
    return None if policy is None else getattr(policy, "__name__", None) or str(policy)


def as_policy(policy: Any) -> Policy:
    """A policy from itself or anything that names it. None means the global one."""
    if isinstance(policy, Policy):
        return policy
    return _global if (name := policy_name(policy)) is None else Policy(name)


def set_global_policy(policy: str | Policy | None) -> None:
    """Set the policy of layers that are made from now on. A layer's `dtype=` overrides it."""
    global _global
    _global = as_policy(policy or "float32")


def global_policy() -> Policy:
    """The policy that a layer gets if it is made now with no `dtype`. It starts as "float32"."""
    return _global


# Their newer names in Keras.
DTypePolicy, dtype_policy, set_dtype_policy = Policy, global_policy, set_global_policy

if not TYPE_CHECKING:  # a type checker would take it to mean that every name exists
    __getattr__ = explain_omitted(
        __name__,
        {
            "LossScaleOptimizer": "`compile` adds loss scaling. To tune it, use `optimizers.LossScaleOptimizer`.",
        },
    )
