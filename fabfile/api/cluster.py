"""`Cluster`, put together from one class for each area of the product."""

from .dashboard import DashboardMethods
from .executors import ExecutorMethods
from .files import FileMethods
from .health import HealthMethods
from .nodes import NodeMethods
from .remote import RemoteMethods
from .rental import RentalMethods
from .runs import RunMethods
from .sharing import SharingMethods
from .sweeps import SweepMethods
from .training import TrainingMethods
from .workers import WorkerMethods


class Cluster(
    NodeMethods,
    SharingMethods,
    FileMethods,
    RemoteMethods,
    SweepMethods,
    ExecutorMethods,
    RunMethods,
    DashboardMethods,
    WorkerMethods,
    TrainingMethods,
    HealthMethods,
    RentalMethods,
):
    """The nodes of an inventory, with a method for each task.

    Methods import what they need when they run, so that a short task starts quickly.
    """

    def __repr__(self) -> str:
        scope = self._scope
        chosen = f", nodes={scope.choice['nodes']!r}" if scope.names_nodes else ""
        return f"<Cluster of {scope.inventory.project.root}{chosen}>"
