"""Counter-based random numbers: a hash of the element's position and a key.

They need no state beyond the key, so a recomputed value, a resumed run and any number of threads
all give the same bits.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from shohin.ir.core import Value, variable
from shohin.ir.dtypes import FLOAT32, INT32, UINT32
from shohin.ir.elementwise import cast, cos, iota, log, sqrt
from shohin.runtime.abi import CALL_COUNTER, ENTROPY


def _mix(x: Value) -> Value:
    # The "lowbias32" constants, from Chris Wellons's search for integer hash functions.
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


def call_key() -> Value:
    """A key that differs on every call. Take it outside any region."""
    return variable(CALL_COUNTER, (), UINT32)


def entropy() -> Value:
    """Bits that differ each time a model is loaded, but are zero in training and in C. Take them
    outside any region."""
    return variable(ENTROPY, (), UINT32)


def derive_key(key: Value, stream: Value | int) -> Value:
    """A uint32 key that is independent of `key` and of those of other streams."""
    number = cast(stream, UINT32) if isinstance(stream, Value) else stream % 2**32
    return _mix(_mix(key + 0x9E3779B9) ^ number)


def uniform(key: Value, shape: Sequence[int], first: Value | int = 0) -> Value:
    """Floats in [0, 1). `first` is the position of element 0, for a part of a larger tensor."""
    positions = cast(iota(shape), UINT32) + first
    bits = _mix(_mix(positions + key) ^ key)
    return cast(cast(bits >> 8, INT32), FLOAT32) * 2.0**-24


def normal(key: Value, shape: Sequence[int]) -> Value:
    radius = sqrt(log(1 - uniform(derive_key(key, 0), shape)) * -2)
    return radius * cos(uniform(derive_key(key, 1), shape) * (2 * math.pi))
