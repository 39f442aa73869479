"""Models with cells, of formats 1 to 3."""

import numpy as np

from . import State, converts


@converts("cell_layout", before=4)
def _cell_layout(state: State) -> State:
    """Their cells were cut by the coordinates alone."""
    return state | {"level_features": np.zeros(0, np.intp), "tie_break": 0.0}


@converts("cell_expansions", before=4)
def _cell_expansions(state: State) -> State:
    """Their cells list every row, and not only the first row of each point."""
    return state | {"cell_coef": dict.fromkeys(state["layouts"], state["coef"])}
