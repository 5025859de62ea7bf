"""A real Slurm on a `lan` fleet: munged and slurmctld beside the controller, and a slurmd on each node.

def test_something(lan, start_slurm):
    slurm = start_slurm("n1", "n2", cpus=2, max_array_size=4, login="gate")
"""

import os
import shlex
import subprocess

import pytest

from . import processes
from .network import CONTROLLER_ADDRESS
from .waiting import SEARCH_PATH, need, wait_until

PARTITION = "main"

_CONFIG = """ClusterName=test
SlurmctldHost=controller({address})
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmdLogFile={folder}/slurmd-%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
ReturnToService=2
KillWait=2
MessageTimeout=30
MaxArraySize={max_array_size}
"""


class SlurmCluster:
    """Every namespace finds it through /etc/slurm, so no variable needs to be set.

    Names that are not nodes of the fleet yet are added, but not listed in hosts.yaml. `login` adds a node
    without a slurmd, with its workdir under `shared`, as `slurm.login`. Without one, jobs are submitted from
    the controller, so the nodes get to see the project folder. `config` holds further lines of slurm.conf.
    """

    def __init__(self, fleet, names, *, cpus=2, gpus=0, max_array_size=1001, login=None, config=""):
        for program in ("munged", "slurmctld", "slurmd", "srun"):
            need(program)
        self.fleet, self.names = fleet, list(names)
        self.shared = fleet.folder / "shared"
        """A folder that the controller, the login node and all nodes see."""
        self.shared.mkdir(exist_ok=True)
        self.folder = fleet.tmp / "slurm"  # short, for its sockets
        (self.folder / "etc").mkdir(parents=True)
        self._daemons = {}
        for name in self.names:
            if name not in fleet.servers:
                fleet.add_node(name, listed=False)
            if not login:
                fleet.network.hosts[name].sh(f"umount {shlex.quote(str(fleet.root.parent))}")
        if login:
            fleet.add_node(login, workdir=str(self.shared / fleet.root.name))
            fleet.configure(slurm={"login": login})
        else:
            fleet.give_agent(fleet.home)
        self._configure(cpus, gpus, max_array_size, config)

    def _configure(self, cpus, gpus, max_array_size, more):
        network, etc = self.fleet.network, self.folder / "etc"
        lines = [
            _CONFIG.format(address=CONTROLLER_ADDRESS, folder=self.folder, max_array_size=max_array_size)
        ]
        if gpus:
            lines.append("GresTypes=gpu")
            devices = [self.folder / f"gpu{index}" for index in range(gpus)]
            for device in devices:
                device.symlink_to("/dev/null")
            (etc / "gres.conf").write_text("".join(f"Name=gpu File={device}\n" for device in devices))
        resources = f"CPUs={cpus} RealMemory=4000" + (f" Gres=gpu:{gpus}" if gpus else "")
        lines += [f"NodeName={name} NodeAddr={network.addresses[name]} {resources}" for name in self.names]
        lines += [f"PartitionName={PARTITION} Nodes=ALL Default=YES MaxTime=INFINITE State=UP", more, ""]
        (etc / "slurm.conf").write_text("\n".join(lines))
        hosts = shlex.quote(str(self.fleet.folder / "etc_hosts"))
        network.controller.sh(f"hostname controller; mount --bind {hosts} /etc/hosts")
        for namespace in (network.controller, *network.hosts.values()):
            namespace.sh(f"mount --bind {etc} /etc/slurm")

    def start(self):
        folder, controller = self.folder, self.fleet.network.controller
        key = folder / "munge.key"
        key.write_bytes(os.urandom(128))
        key.chmod(0o600)
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed", "log")]
        self._spawn(
            "munged", controller, "munged", "-F", "--force", f"--socket={folder}/munge.socket", *files
        )
        wait_until((folder / "munge.socket").exists, self.logs)
        self._before_slurmctld()
        self._spawn("slurmctld", controller, "slurmctld", "-D")
        self._wait_for("slurmctld", "Running as primary")
        for name in self.names:
            self.start_node(name)
        wait_until(lambda: set(self.run("sinfo", "-hN", "-o%T").split()) == {"idle"}, self.logs)

    def _before_slurmctld(self):
        pass

    def _wait_for(self, label, text):
        wait_until(lambda: text in (self.folder / f"{label}.out").read_text(), self.logs)

    def start_node(self, name):
        self._spawn(f"slurmd-{name}", self.fleet.network.hosts[name], "slurmd", "-D", "-N", name)

    def _spawn(self, label, namespace, program, *words):
        with (self.folder / f"{label}.out").open("w") as output:
            self._daemons[label] = subprocess.Popen(
                [*namespace.prefix, need(program), *words],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                # Step daemons leave their parent, and are found again by this.
                env={"PATH": SEARCH_PATH, processes.VARIABLE: self._token},
                start_new_session=True,
            )

    @property
    def _token(self):
        return f"{self.fleet.token}-slurm"

    def run(self, *words):
        """The stdout of one of Slurm's programs, run beside the controller."""
        return self.fleet.network.controller.sh(f"cd {shlex.quote(str(self.shared))}; {shlex.join(words)}")

    def submit(self, command, *options):
        """Somebody else's batch job. Returns its id."""
        export = f"--export=PATH,{processes.VARIABLE}={self._token}"
        return self.run(
            "sbatch", "--parsable", "--output=/dev/null", export, *options, "--wrap", command
        ).strip()

    def jobs(self, states="all"):
        """States by id, with array tasks as `ID_TASK`."""
        return dict(line.split() for line in self.run("squeue", "-hr", f"-t{states}", "-o%i %T").splitlines())

    def unfinished_jobs(self):
        return self.jobs("pending,configuring,running,suspended,completing")

    def active_jobs(self):
        """The same, once Slurm has tidied up after the jobs that have ended, which nobody else need wait for."""

        def settled():
            jobs = self.unfinished_jobs()
            return "COMPLETING" not in jobs.values() and [jobs]

        return wait_until(settled, "jobs to complete")[0]

    def logs(self):
        return "Slurm:\n" + "\n".join(path.read_text()[-1500:] for path in sorted(self.folder.glob("*.out")))

    def stop(self):
        """Ends the daemons and the jobs of `submit`. Leftovers of the product are for the fleet to find."""

        def all_gone():
            left = processes.started_by(self._token)
            processes.kill(left)
            return not left

        for daemon in self._daemons.values():
            daemon.kill()
            daemon.wait()
        wait_until(all_gone, "Slurm's processes to end")


@pytest.fixture
def start_slurm(lan):
    """A function of node names, and of SlurmCluster's options, that returns a running cluster."""
    clusters = []

    def start(*names, kind=SlurmCluster, **options):
        clusters.append(kind(lan, names, **options))
        clusters[-1].start()
        return clusters[-1]

    yield start
    for cluster in clusters:
        cluster.stop()
