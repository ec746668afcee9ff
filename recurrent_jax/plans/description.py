"""Describes a plan's requests, for its `repr`."""

import numpy as np

from pallas_kernels.batch import table as fields
from recurrent_jax.plans.capacity import Capacity

_MOST = 12  # The entries of a list that are shown.


def describe_requests(table: np.ndarray, capacity: Capacity) -> str:
    """Lists what `plan_batch` was given, and flags any requests in a special state."""
    first_page = fields.FIELDS * (capacity.requests + 1)
    columns = table[:first_page].reshape(fields.FIELDS, -1)
    used = columns[:, : columns[fields.COUNT, 0]]
    shown = {"lengths": used[fields.END] - used[fields.START], "computed": used[fields.COMPUTED]}
    if capacity.slots:
        shown["slots"] = used[[fields.TARGET, fields.SPECULATIVE_TARGET]].max(axis=0, initial=-1)
    texts = {name: _listed(values.tolist()) for name, values in shown.items()}
    if width := capacity.pages_per_request:
        pages = table[first_page:][: used.shape[1] * width].reshape(-1, width).clip(min=-1)
        rows = [(np.trim_zeros(row + 1, "b") - 1).tolist() for row in pages[: _MOST + 1]]
        texts["page_table"] = _listed([_listed(row) for row in rows])
    states = {
        "speculative": used[fields.SPECULATIVE] > 0,
        "overflowed": used[fields.TARGET] == fields.OVERFLOWED,
        "finished": used[fields.TARGET] == fields.FINISHED,
    }
    texts |= {name: _listed(flags.tolist()) for name, flags in states.items() if flags.any()}
    return ", ".join(f"{name}={text}" for name, text in texts.items())


def _listed(values: list[object]) -> str:
    return f"[{', '.join(map(str, values[:_MOST] + ['…'] * (len(values) > _MOST)))}]"
