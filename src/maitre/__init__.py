"""One queue for every LLM call. Only the names in `__all__` are public."""

from maitre.client.pools import pool
from maitre.core.extensions import Call, Cost, Decision, register_admission_hook, register_cost_source

__version__ = "0.1.0"

__all__ = ["Call", "Cost", "Decision", "__version__", "pool", "register_admission_hook", "register_cost_source"]
