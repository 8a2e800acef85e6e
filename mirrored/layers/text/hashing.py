"""Categories without a vocabulary, by the hash functions that Keras uses."""

import struct
from typing import Any

import numpy as np

from mirrored.graph.tensor import Array, Tensor
from mirrored.layers.layer import catalog
from mirrored.layers.text.host import HostLayer, number_each, to_utf8
from mirrored.ops.checks import positive

Salt = list[int] | None


def checked_salt(salt: Any) -> Salt:
    if salt is None:
        return None
    halves = list(salt) if isinstance(salt, list | tuple) else [salt, salt]
    if len(halves) != 2 or not all(isinstance(half, int | np.integer) and 0 <= half < 2**64 for half in halves):
        raise ValueError(f"`salt` must be one or two integers from 0 to 2^64 - 1, but got {salt!r}.")
    return [int(half) for half in halves]


def bucket(token: bytes, count: int, salt: Salt) -> int:
    """Hash a token to one of `count` buckets, by FarmHash's Fingerprint64 or, with a salt, by SipHash-2-4."""
    import farmhash
    import siphashc

    return (
        farmhash.Fingerprint64(token) if salt is None else siphashc.siphash(struct.pack("<2Q", *salt), token)
    ) % count


@catalog.add()
class Hashing(HostLayer):
    """Maps each string or integer to one of `num_bins` indices by hashing it, with no vocabulary.

    `mask_value`, if given, has index 0 to itself. `salt`, one or two integers, selects another hash function.
    `output_mode` is "int", or an encoding as in `CategoryEncoding`.

    It runs on the host, so in a model its integers must be columns of an input, not results of other layers.
    """

    _takes_numbers = True
    _input_dtype = None
    _largest_id = 2**53  # any integer may come, and must not be rounded on its way

    def __init__(
        self,
        num_bins: int,
        mask_value: str | int | None = None,
        salt: Any = None,
        output_mode: str = "int",
        sparse: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(output_mode, sparse, **kwargs)
        self.num_bins, self.mask_value, self.salt = positive("num_bins", num_bins), mask_value, checked_salt(salt)
        if self.output_mode == "int":
            self._integer_dtype = self._integer_dtype or "int64"

    def _number(self, values: Array) -> Array:
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise ValueError(f"Layer {self.name!r} cannot hash NaN or infinity. Fill in what is missing.")
        return number_each(self._bin, values, "int32" if self.num_bins <= 2**31 else "int64")

    def _bin(self, value: Any) -> int:
        token = _token(value)
        if self.mask_value is None or self.num_bins == 1:
            return bucket(token, self.num_bins, self.salt)
        is_mask = token == _token(self.mask_value) if isinstance(value, str | bytes) else value == self.mask_value
        return 0 if is_mask else 1 + bucket(token, self.num_bins - 1, self.salt)

    def call(self, inputs: Any) -> Tensor:
        return self._encode(self._numbers(inputs), self.num_bins)


def _token(value: Any) -> bytes:
    """A number is hashed as the digits of its whole part."""
    return value if isinstance(value, bytes) else to_utf8(value if isinstance(value, str) else str(int(value)))
