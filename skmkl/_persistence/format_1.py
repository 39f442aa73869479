"""All that is needed to read pickles of format 1. Nothing else in the package knows of it.

Those pickles name classes by the modules that they then lived in. `install` makes each of those
names importable, as today's class or as a stand-in that turns into it. Today's classes are reached
by their tags, so this file does not change when they move.
"""

import sys
from functools import partial
from types import ModuleType
from typing import Any

from . import CLASSES, State, build, class_to_load, converts


@converts("one_hot_encoding", before=2)
def _table_encoder(state: State) -> State:
    categories = state["one_hot"].categories_ if state["categorical"] else []
    levels = [of_column.tolist() for of_column in categories]
    return {"numeric": state["numeric"], "categorical": state["categorical"], "levels": levels}


@converts("chaos_bound", before=2)
def _chaos_bound(state: State) -> State:
    state["description_length"] = state.pop("price")
    return state


@converts("bound_report", before=2)
def _bound_report(state: State) -> State:
    state.pop("unclipped", None)  # a cached value
    # The next conversion reads only which families of bounds were guarantees.
    guarantee = build(2, "bound_family", is_guarantee=True)
    return state | {"families": {"chaos": guarantee, "pac_bayes": guarantee}}


class _FeatureViews:
    """Held by an estimator and by its `kernel_`, each of which takes what it needs."""

    kernel: Any
    view_names: list[str]
    view_of: Any

    def views(self) -> Any:
        return build(
            2, "views", kernel=self.kernel, view_names=self.view_names, view_of=self.view_of
        )

    def schema(self, layout: Any, names: Any = None) -> Any:
        """`layout` is "list", a table's labels, or a matrix's width."""
        if layout == "list":
            return build(2, "list_schema")
        is_table = isinstance(layout, list)
        labels = layout if is_table else None
        return build(
            2,
            "table_schema",
            width=len(layout) if is_table else layout,
            labels=labels if names is None else names.tolist(),
            views=self.kernel.column_groups(),
            views_may_be_absent=type(self.kernel.parts_[0].kernel) is CLASSES["mean_imputed"],
        )


class _PrecomputedViews(_FeatureViews):
    n_train: int
    depth: int

    def __setstate__(self, state: State) -> None:
        vars(self).update(state)
        self.kernel = CLASSES["stack_bank"](state["positions"], self.views().kernel_names)

    def schema(self, layout: Any, names: Any = None) -> Any:
        labels = None if names is None else names.tolist()
        return build(2, "stack_schema", n_train=self.n_train, depth=self.depth, labels=labels)


@converts("stack_columns", before=2)
def _stack_columns(state: State) -> State:
    state["kernel"] = state.pop("views").kernel
    return state


@converts("learned_kernel", before=2)
def _learned_kernel(state: State) -> State:
    views = state["_views"]
    schema = views.schema(state["_columns"])
    return {"_bank": views.kernel, "_weights": state["_weights"], "_schema": schema}


@converts("svc", "svc_cv", "svr", "gaussian_width_svc", "one_class_svm", before=2)
def _estimator(state: State) -> State:
    if "_predictor" not in state:  # it was not fitted
        return state
    views = state.pop("_views")
    del state["_impute"]
    for name in state.keys() & {"C", "epsilon"}:
        state.setdefault(f"{name}_", state[name])
    state["_model"] = build(
        2,
        "model",
        schema=views.schema(state.pop("_layout"), state.get("feature_names_in_")),
        views=views.views(),
        predictor=state.pop("_predictor"),
        multiclass=state.pop("_contests", None),
        row_sketch=state.pop("_row_sketch", None),
        attributes={name: value for name, value in state.items() if name.endswith("_")},
    )
    return state


# For each old module, its classes: the tag of today's class, or a stand-in for one that is gone.
# No module of today's package may have one of these names.
_OLD_NAMES: dict[str, dict[str, str | type]] = {
    "_fit.classes": {"Contests": "multiclass"},
    "_fit.fingerprints": {"RowSketch": "row_sketch"},
    "_fit.precomputed": {"PrecomputedViews": _PrecomputedViews},
    "_fit.predictors": {
        "Expansions": "landmark_expansions",
        "LearnedKernel": "learned_kernel",
        "StackColumns": "stack_columns",
        "SupportVectors": "support_vectors",
    },
    "_fit.views": {"FeatureViews": _FeatureViews},
    "_gaussian_width": {"GaussianWidthSVC": "gaussian_width_svc"},
    "_one_class": {"MultiKernelOneClassSVM": "one_class_svm"},
    "_scoring": {"BoundScorer": "bound_scorer", "FullSampleSplit": "full_sample_split"},
    "_svc": {"MultiKernelSVC": "svc"},
    "_svc_cv": {"MultiKernelSVCCV": "svc_cv"},
    "_svr": {"MultiKernelSVR": "svr"},
    "_widths.single": {"WidthPath": "width_path"},
    "bounds._chaos": {"Estimate": "estimate"},
    "bounds._chaos_bound": {"ChaosBound": "chaos_bound"},
    "bounds._pac_bayes": {"PacBayesBound": "pac_bayes_bound"},
    "bounds._report": {
        "BinaryBounds": "binary_bounds",
        "BoundReport": "bound_report",
        "Corollary4": "corollary_4",
    },
    "inspection._bound": {"BoundDisplay": "bound_display"},
    "inspection._kernel_weights": {"KernelWeightsDisplay": "kernel_weights_display"},
    "inspection._width_path": {"WidthPathDisplay": "width_path_display"},
    "kernels._base": {"Kernel": "kernel"},
    "kernels._dot": {"Linear": "linear", "Polynomial": "polynomial"},
    "kernels._encoding": {"TableEncoder": "one_hot_encoding"},
    "kernels._foreign": {
        "Function": "callable_kernel",
        "GaussianProcessKernel": "gaussian_process_kernel",
        "Lookup": "lookup",
    },
    "kernels._joined": {"Bundle": "prepared_rows", "Joined": "joined", "Part": "part"},
    "kernels._missing": {"MeanImputed": "mean_imputed"},
    "kernels._radial": {
        "Chi2": "chi2",
        "GaussianBank": "gaussian_bank",
        "Gaussians": "gaussians",
        "Laplacian": "laplacian",
        "MetricGaussian": "metric_gaussian",
        "RBF": "rbf",
    },
    "kernels._sequences": {"Spectrum": "spectrum", "WeightedDegree": "weighted_degree"},
    "kernels._wrappers": {"PerFeature": "per_feature", "Transformed": "transformed"},
}


def _old_class(classes: dict[str, str | type], name: str) -> type:
    if name not in classes:
        raise AttributeError(name)
    target = classes[name]
    return class_to_load(1, target) if isinstance(target, str) else target


def install() -> None:
    """Make the old modules importable. Each finds a class only when a pickle asks for it."""
    for path, classes in _OLD_NAMES.items():
        module = sys.modules[f"skmkl.{path}"] = ModuleType(f"skmkl.{path}")
        vars(module)["__getattr__"] = partial(_old_class, classes)
