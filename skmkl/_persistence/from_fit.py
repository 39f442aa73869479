"""How the estimators and models of formats 1 to 3 become those of format 4."""

from . import State, build, converts

_ESTIMATORS = "svc", "svc_cv", "svr", "gaussian_width_svc", "one_class_svm"


@converts("model", before=4)
def _model(state: State) -> State:
    """A model held a copy of the estimator's attributes, and a field for each kind of link."""
    attributes = state.pop("attributes")
    loss, noise = state.pop("loss", "squared_error"), state.pop("spread", None)
    multiclass, baseline = state.pop("multiclass"), state.pop("baseline", None)
    link = multiclass or baseline
    if link is None and "offset_" not in attributes:
        link = build(4, "regression_link", loss=loss, noise=noise)
    kept = {"intercepts": attributes["intercept_"], "link": link}
    kept["view_importances"] = attributes["view_importances_"]
    return {"resolution": 0.0, "imputer": None} | state | kept


@converts(*_ESTIMATORS, "auto_classifier", "auto_regressor", "auto_survival", before=4)
def _estimator(state: State) -> State:
    """An estimator held what it now reads from its model, and predicted by its own `intercept_`."""
    if "intercept_" in state:
        object.__setattr__(state["_model"], "intercepts", state.pop("intercept_"))
    return {name: state[name] for name in state if name not in ("view_importances_", "offset_")}


@converts("svr", before=4)
def _svr(state: State) -> State:
    return {"share_weights": True} | state


@converts("auto_regressor", before=4)
def _auto_regressor(state: State) -> State:
    return {"loss": "squared_error"} | state


@converts("spread", before=4)
def _quantile_model(state: State) -> State:
    """No tree looked for jumps in the noise."""
    state.pop("table_parts", None)
    return state | {"finds_jumps": False}
