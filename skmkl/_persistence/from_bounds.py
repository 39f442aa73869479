"""How the reports and the certified wrappers of formats 1 to 3 become those of format 4."""

import math

from . import Retired, State, converts


@converts("bound_family", "trivial_bound", before=4)
def _part_of_report(state: State) -> Retired:
    return Retired(state)


@converts("binary_bounds", before=4)
def _binary_bounds(state: State) -> State:
    """A problem that was skipped held a trivial bound, which had no attributes."""
    return state if vars(state["variants"]["chaos"][0]) else state | {"variants": {}}


@converts("support_bound", before=4)
def _support_bound(state: State) -> State | Retired:
    """A bound that did not apply held the reason, which is also the first of the report's notes."""
    return Retired(state) if state.pop("obstacle") else state


@converts("bound_report", before=4)
def _bound_families(state: State) -> State:
    """Each family had a record. Before the support bound, two guarantees had half of delta each."""
    state = {key: state[key] for key in state.keys() - {"terms", "_chosen_terms"}}  # cached
    families = {name: vars(family) for name, family in state.pop("families").items()}
    shares = {name: f.get("share", 0.5) for name, f in families.items() if f["is_guarantee"]}
    support = (state.pop("joint", None) or {}).get("support")
    state["support_bound"] = None if isinstance(support, Retired) else support
    return {"span_method": "span", "baseline": math.nan, "shares": shares} | state


@converts("holdout_report", "interval_report", before=3)
def _wrapper_report(state: State) -> State:
    """There were no subgroups, doubts, sets or adaptive intervals, and no holdout="all"."""
    own = {"levels": None} if "radius" in state else {"set_misses": None, "set_size": None}
    return {"by_subgroup": (), "is_drawn": True, "doubts": ()} | own | state


@converts("label_sets", before=4)
def _label_sets(state: State) -> State:
    """The probabilities were stored, and the cutoff was lowered for rounding each time."""
    return {"scores": -(1 - 1e-9) * state.pop("probabilities")} | state


@converts("certified_regressor", before=4)
def _point_width(state: State) -> State:
    """Only an adaptive model had that width."""
    return {"_point_width": 0.0} | state
