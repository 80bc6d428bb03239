"""The upper limits of numeric settings and options. Does not import torch."""

import math
import re
from collections.abc import Mapping
from typing import Any

from lit_srm.envs.settings import ENV_LIMITS
from lit_srm.errors import require

_MAX_MAGNITUDE = 10**15
# For every integer that no pattern matches, such as a layer's width, so that a new setting has a limit too.
_DEFAULT_INTEGER_LIMIT = 16_384
# Each pattern is searched in the last component of a key, and the first match applies.
_LIMITS = {
    r"^(updates_per_step|n_step|num_envs|parallel|workers|threads|devices|num_nodes|rings)$": 1_024,
    r"frames$|steps$|updates$|batches$|every$|period$|^seed": _MAX_MAGNITUDE,
    r"episodes$|^samples$|^pool_size$": 100_000,
    **{f"^{name}$": limit for name, limit in ENV_LIMITS.items()},
    r"^side$": ENV_LIMITS["size"],
    r"layers$|_count$|^(mlp_ratio|stretch)$|shift$|margin$|offset$|^(drift|pixels)$": 256,
}


def get_limit(key: str, value: float) -> int:
    name = key.rpartition(".")[2]
    default = _DEFAULT_INTEGER_LIMIT if isinstance(value, int) else _MAX_MAGNITUDE
    return next((limit for pattern, limit in _LIMITS.items() if re.search(pattern, name)), default)


def validate_limits(values: Mapping[str, Any]) -> None:
    """Require that each number in `values`, or in a list there, is finite and within the limit of its key."""
    for key, value in values.items():
        for number in value if isinstance(value, list | tuple) else [value]:
            if isinstance(number, int | float):
                require(isinstance(number, int) or math.isfinite(number), f"{key} must be finite, not {number}")
                limit = get_limit(key, number)
                require(abs(number) <= limit, f"{key}={number} is beyond the limit of {limit:,}")
