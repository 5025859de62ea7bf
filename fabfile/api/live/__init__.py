"""`Cluster.follow`: nodes and runs as they are now, for a client that looks again and again."""

from ...reports.results.data import OWN, PARAMS, RESULT, sort_key
from .files import MOST_FILES
from .follower import Follower
from .table import FAILURES, RESULTS_NAMES, LiveTable, Row, Span, plain, summarise
from .views import RunView

__all__ = [
    "FAILURES",
    "MOST_FILES",
    "OWN",
    "PARAMS",
    "RESULT",
    "RESULTS_NAMES",
    "Follower",
    "LiveTable",
    "Row",
    "RunView",
    "Span",
    "plain",
    "sort_key",
    "summarise",
]
