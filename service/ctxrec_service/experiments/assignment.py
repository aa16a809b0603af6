"""Assigns users to models by a hash of their id, identically in every process."""

from bisect import bisect_right
from collections.abc import Mapping
from hashlib import blake2b
from itertools import accumulate


class ModelAssigner:
    """Assigns users in proportion to `shares`, a weight per model name."""

    def __init__(self, shares: Mapping[str, float]) -> None:
        self._model_names = sorted(name for name, share in shares.items() if share > 0)
        *self._cumulative_shares, self._total_share = accumulate(
            shares[name] for name in self._model_names
        )
        # The salt depends only on the names: other models get an independent assignment, while
        # changing only the shares reassigns as few users as possible.
        self._salt = blake2b(" ".join(sorted(shares)).encode(), digest_size=16).digest()

    def assign_model(self, user_id: str) -> str:
        digest = blake2b(user_id.encode(), digest_size=6, salt=self._salt).digest()
        fraction = int.from_bytes(digest) / 2**48
        index = bisect_right(self._cumulative_shares, fraction * self._total_share)
        return self._model_names[index]
