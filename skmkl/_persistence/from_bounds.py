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
    families = {name: vars(family) for name, family in state.pop("families").items()}
    shares = {name: f.get("share", 0.5) for name, f in families.items() if f["is_guarantee"]}
    support = (state.pop("joint", None) or {}).get("support")
    state["support_bound"] = None if isinstance(support, Retired) else support
    return {"span_method": "span", "baseline": math.nan, "shares": shares} | state
