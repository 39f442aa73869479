"""A readable label for each kernel."""

from .._data.schema import Schema, TableSchema
from ..kernels import Kernel, PerFeature
from ..kernels._joined import Joined
from ..kernels._wrappers import Wrapper
from .views import Views


def column_names(schema: Schema) -> list[str]:
    if not isinstance(schema, TableSchema):
        return []
    labels = schema.labels or range(schema.width)
    return [label if isinstance(label, str) else f"column {label}" for label in labels]


def kernel_labels(views: Views, schema: Schema) -> list[str]:
    """The view's name, and what sets the kernel apart within it."""
    labels = views.kernel_names
    if not isinstance(views.kernel, Joined):
        return labels
    names = column_names(schema)
    for part in views.kernel.parts_:
        chosen = [part.columns] if isinstance(part.columns, int) else part.columns
        own = names if chosen is None else [names[column] for column in chosen]
        for position, detail in zip(part.positions, _details(part.kernel, own), strict=True):
            view = views.view_names[views.view_of[position]]
            labels[position] = f"{view}: {detail}" if detail else view
    return labels


def _details(kernel: Kernel, columns: list[str] | None) -> list[str]:
    """`columns` names the kernel's input, if those names are known."""
    if isinstance(kernel, Wrapper):
        return _details(kernel.kernel_, columns if kernel.keeps_columns else None)
    if not isinstance(kernel, PerFeature):
        return kernel.member_labels()
    names = columns or [part.name for part in kernel.parts_]
    return [
        f"{name}, {detail}" if part.kernel.n_kernels > 1 else name
        for name, part in zip(names, kernel.parts_, strict=True)
        for detail in _details(part.kernel, None)
    ]
