"""How the kernels of formats 1 to 3 become those of format 4."""

from typing import Any

import numpy as np

from . import CLASSES, State, build, converts


@converts("table_bank", before=4)
def _table_bank(state: State) -> Any:
    """A fitted bank had just the four kernels that are now its first part."""
    state = {"neighbours": False, "tempered": False} | state
    if "coding_" not in state:
        return state
    names = "coding_", "metric_", "rates_", "relevances_", "uses_labels", "uncovered"
    kernel = build(4, "table_metric_kernels", **{name: state.pop(name) for name in names})
    part = build(4, "part", name="table", kernel=kernel, columns=None, positions=np.arange(4))
    return build(4, "table_bank", **state).join([part])


@converts("part", "cell_layout", "mean_imputed", "transformed", before=4)
def _holder_of_table_bank(state: State) -> State:
    """A model's rows were prepared for those four kernels alone, so it holds them unjoined."""
    name = "kernel" if "positions" in state or "partitions" in state else "kernel_"
    bank: Any = state.get(name)
    plain: Any = CLASSES["table_bank"]
    if isinstance(bank, plain):
        methods = "prepare", "stack", "diagonal", "combine", "products"
        if any(getattr(type(bank), method) is not getattr(plain, method) for method in methods):
            raise ValueError(f"{type(bank).__name__} overrides TableBank's values. Fit it again.")
        state[name] = bank.parts_[0].kernel
    return state


@converts("table_scale", "table_sparse_coding", "table_trend", "table_text", before=4)
def _table_parts(state: State) -> State:
    """The units of numbers had other names, and every kernel was told if its view may be absent."""
    names = {"spread": "std", "spreads": "sizes", "spreads_": "stds_"}
    return {names.get(key, key): value for key, value in state.items() if key != "may_be_absent"}


@converts("mean_imputed", before=4)
def _mean_imputed(state: State) -> State:
    """At first, the mean was over all the rows."""
    return {"max_rows": None} | state


@converts("transformed", before=4)
def _transformed(state: State) -> State:
    """At first, nothing was recorded of the transformer's use of the labels."""
    return {"_saw_labels": False, "_cross_fitted": False} | state


@converts("metric_gaussian", before=2)
def _metric_gaussian(state: State) -> State:
    """The columns' variances were not kept, and counted as 1."""
    return {"variances_": np.array(1.0)} | state
