"""Reading what a display has drawn."""

from itertools import pairwise
from xml.etree import ElementTree

import matplotlib.pyplot as plt
import numpy as np


def row_labels(display):
    return [label.get_text() for label in np.ravel(display.ax_)[0].get_yticklabels()]


def texts(display):
    return [text.get_text() for text in display.ax_.texts]


def widths(bars):
    return [bar.get_width() for bar in bars]


def assert_readable(display):
    """Nothing leaves the figure, and no row's label touches the next."""
    display.figure_.canvas.draw()
    for ax in np.ravel(display.ax_):
        box, page = ax.get_tightbbox(), display.figure_.bbox.padded(1)
        assert page.contains(*box.min) and page.contains(*box.max)
        boxes = [label.get_window_extent() for label in ax.get_yticklabels()]
        assert not any(above.overlaps(below) for above, below in pairwise(boxes))


def drawn_text(display, folder):
    """Every string in the picture. One that was read as a formula would be missing."""
    with plt.rc_context({"svg.fonttype": "none"}):
        display.figure_.savefig(folder / "plot.svg")
    return set(ElementTree.parse(folder / "plot.svg").getroot().itertext())
