"""Cells of similar rows, from repeated cuts across a direction of large variance."""

from dataclasses import dataclass

import numpy as np

from .._persistence import stored
from .._utils.arrays import Array, inner, spread

_SAMPLE_ROWS = 512


@stored("partition")
@dataclass(frozen=True, eq=False)
class Partition:
    """A binary tree. `children` are positions of nodes, or -1 - c for the cell c.

    At a node, a point's place is its position along the node's direction plus its own offset. The
    offsets differ between points, so no cut meets a tie, and `find` gives each its own cell.
    """

    directions: Array
    thresholds: Array
    children: Array
    cells: list[Array]  # the training rows in each

    @classmethod
    def of(
        cls,
        points: Array,
        offsets: Array,
        max_rows: int,
        n_power_steps: int,
        rng: np.random.Generator,
    ) -> "Partition":
        """Cut distinct points into cells. With fewer `n_power_steps`, more is left to chance."""
        n_nodes = (len(points) - 1) // max_rows
        directions = rng.normal(size=(n_nodes, points.shape[1]))
        thresholds, children = np.zeros(n_nodes), np.zeros((n_nodes, 2), np.intp)
        cells: list[Array] = []
        # Each item has some rows, the number of cells that they make, and the link to them.
        pending, node = [(np.argsort(offsets), n_nodes + 1, np.zeros(1, np.intp))], 0
        while pending:
            rows, n_cells, link = pending.pop()
            if n_cells == 1:
                link[:] = -1 - len(cells)
                cells.append(np.sort(rows).astype(np.int32))
                continue
            some = points[rows[spread(len(rows), _SAMPLE_ROWS)]].astype(np.float64)
            some = some - some.mean(axis=0)
            for _ in range(n_power_steps):
                pulled = some @ directions[node] @ some
                directions[node] = pulled / (np.linalg.norm(pulled) + 1e-30)
            places = inner(points[rows], directions[node]) + offsets[rows]
            order, n_left = np.argsort(places, kind="stable"), n_cells // 2
            cut = len(rows) * n_left // n_cells
            link[:], thresholds[node] = node, places[order[cut - 1 : cut + 1]].mean()
            pending.append((rows[order[:cut]], n_left, children[node, :1]))
            pending.append((rows[order[cut:]], n_cells - n_left, children[node, 1:]))
            node += 1
        return cls(directions, thresholds, children, cells)

    def find(self, points: Array, offsets: Array) -> Array:
        """Each new row's cell."""
        nodes = np.full(len(points), 0 if len(self.thresholds) else -1)
        while len(rows := np.flatnonzero(nodes >= 0)):
            at = nodes[rows]
            places = inner(points[rows], self.directions[at]) + offsets[rows]
            is_right = places > self.thresholds[at]
            nodes[rows] = self.children[at, is_right.astype(int)]
        return -1 - nodes
