"""A Slurm site with accounting, which limits and --clusters need: MariaDB, slurmdbd and a second slurmctld."""

import shlex

from .network import CONTROLLER_ADDRESS
from .slurm import SlurmCluster
from .waiting import need, wait_until

_DATABASE = (
    "--innodb-log-file-size=4M --innodb-flush-log-at-trx-commit=0 --debug-no-sync --innodb-use-native-aio=0"
)
_DAEMON = """AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
DbdHost=controller
SlurmUser=root
PidFile={folder}/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
"""
_ACCOUNTING = """AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost={address}
AccountingStoragePass={folder}/munge.socket
AccountingStorageEnforce=limits,qos
"""


class SlurmSite(SlurmCluster):
    """The nodes belong to the cluster `test`, which `run` asks."""

    def __init__(self, fleet, names, **options):
        for program in ("mariadbd", "my_print_defaults", "slurmdbd"):
            need(program)
        config = _ACCOUNTING.format(address=CONTROLLER_ADDRESS, folder=fleet.tmp / "slurm")
        super().__init__(fleet, names, config=config, **options)

    def _before_slurmctld(self):
        controller, data = self.fleet.network.controller, self.folder / "database"
        options = ["--no-defaults", "--user=root", f"--datadir={data}", *_DATABASE.split()]
        controller.sh(
            shlex.join(
                [
                    "mariadb-install-db",
                    *options,
                    "--auth-root-authentication-method=normal",
                    "--skip-test-db",
                    "--skip-name-resolve",
                ]
            )
        )
        self._spawn(
            "mariadbd",
            controller,
            "mariadbd",
            *options,
            "--bind-address=127.0.0.1",
            f"--socket={data}/socket",
        )
        self._wait_for("mariadbd", "ready for connections")
        settings = self.folder / "etc/slurmdbd.conf"
        settings.write_text(_DAEMON.format(folder=self.folder))
        settings.chmod(0o600)
        self._spawn("slurmdbd", controller, "slurmdbd", "-D")
        self._wait_for("slurmdbd", "started")
        self.run("sacctmgr", "-i", "add", "cluster", "test")

    def limit(self, jobs):
        """Sets MaxSubmitJobs, and waits until slurmctld knows."""
        self.run("sacctmgr", "-i", "modify", "user", "root", "set", f"MaxSubmitJobs={jobs}")
        wait_until(lambda: f"MaxSubmitJobs={jobs}(" in self.run("scontrol", "show", "assoc_mgr"))

    def add_default_cluster(self):
        """Starts the cluster `near`, which has no arrays and no working node. Returns the env of its users."""
        folder = self.folder / "near"
        folder.mkdir()
        text = (self.folder / "etc/slurm.conf").read_text().replace("ClusterName=test", "ClusterName=near")
        for name in ("state", "slurmctld."):
            text = text.replace(f"{self.folder}/{name}", f"{folder}/{name}")
        (folder / "slurm.conf").write_text(f"{text}MaxArraySize=0\nSlurmctldPort=6827\nSlurmdPort=6828\n")
        self.run("sacctmgr", "-i", "add", "cluster", "near")
        self._spawn(
            "near", self.fleet.network.controller, "slurmctld", "-D", "-f", str(folder / "slurm.conf")
        )
        self._wait_for("near", "Running as primary")
        return {"SLURM_CONF": str(folder / "slurm.conf")}
