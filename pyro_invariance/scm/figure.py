"""The figure of an SCM."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pyro_invariance.report.graph import plot_nodes_and_edges
from pyro_invariance.scm.model import SCM, require_scm

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_graph(scm: SCM, *, ax: Axes | None = None) -> Axes:
    """Draw :attr:`SCM.graph`, with causes to the left of their effects.

    Hidden sites and their edges are dashed. Sites that were intervened on are orange.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from pyro_invariance import zoo
    >>> scm = SCM(zoo.underidentified_linear, hidden=["H"])
    >>> ax = plot_graph(scm.do({"X1": 0.0}), ax=Figure().subplots())
    >>> [text.get_text() for text in ax.get_legend().get_texts()]
    ['observed', 'hidden', 'intervened']
    """
    require_scm(scm)
    return plot_nodes_and_edges(scm.graph, scm.hidden, scm.intervened, ax)
