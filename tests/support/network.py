"""A private network: a bridge and the controller in one namespace, and a namespace for each node.

None has a default route. Each is held by a process that reads our pipe, so it goes when we do.
"""

import json
import os
import subprocess

from . import processes
from .waiting import SEARCH_PATH, lacking, need

CONTROLLER_ADDRESS = "10.77.0.1"


class Namespace:
    """Its own network, mounts and host name, or only some of these."""

    def __init__(self, kinds=("--net", "--mount", "--uts")):
        self._holder = subprocess.Popen(
            ["unshare", *kinds, "sh", "-c", "echo ready; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"PATH": SEARCH_PATH},
        )
        if not self._holder.stdout.readline():
            lacking("permission to make namespaces")
        self.pid = self._holder.pid
        self.prefix = ["nsenter", "-t", str(self.pid), *kinds]

    def sh(self, script):
        done = subprocess.run(
            [*self.prefix, "sh", "-ec", script], capture_output=True, text=True, env={"PATH": SEARCH_PATH}
        )
        assert done.returncode == 0, f"{script}\n{done.stderr}"
        return done.stdout

    def close(self):
        self._holder.communicate()


class Network:
    def __init__(self):
        if os.geteuid() != 0:
            lacking("root, for network namespaces")
        need("ip"), need("nft")
        self.controller = Namespace()
        self.controller.sh(
            "ip link set lo up; ip link add br0 address 02:00:00:00:77:01 type bridge;"
            f"ip addr add {CONTROLLER_ADDRESS}/16 dev br0; ip link set br0 up"
        )
        self.hosts = {}
        self.addresses = {"controller": CONTROLLER_ADDRESS}

    def add(self, name, interface="eth0"):
        host = self.hosts[name] = Namespace()
        number = len(self.hosts)
        address = self.addresses[name] = f"10.77.{1 + number // 250}.{1 + number % 250}"
        self.controller.sh(
            f"ip link add v{number} type veth peer name {interface} netns {host.pid};"
            f"ip link set v{number} master br0 up"
        )
        host.sh(
            f"hostname {name}; ip link set lo up; ip addr add {address}/16 dev {interface};"
            f"ip link set {interface} up"
        )
        return host

    def cut(self, name, peer="controller"):
        """Drops every packet between the two, silently."""
        address = self.addresses[peer]
        self.hosts[name].sh(
            "nft add table ip cut;"
            "nft add chain ip cut in '{ type filter hook input priority 0; }';"
            "nft add chain ip cut out '{ type filter hook output priority 0; }';"
            f"nft add rule ip cut in ip saddr {address} drop; nft add rule ip cut out ip daddr {address} drop"
        )

    def limit_uplink(self, megabits):
        """Shapes what the controller sends, or with None lifts the limit. What nodes send each other passes by."""
        need("tc")
        shape = f"tbf rate {megabits}mbit burst 256kb latency 20ms"
        self.controller.sh(
            f"tc qdisc replace dev br0 root {shape}" if megabits else "tc qdisc del dev br0 root"
        )

    def uplink_bytes(self):
        """How much the controller has sent so far."""
        (link,) = json.loads(self.controller.sh("ip -json -stats link show br0"))
        return link["stats64"]["tx"]["bytes"]

    def heal(self, name):
        self.hosts[name].sh("nft delete table ip cut")

    def close(self):
        namespaces = [*self.hosts.values(), self.controller]
        # Slurm's step daemons wipe their environment, so only their namespace shows that they are ours.
        processes.kill(processes.sharing_a_network_with([namespace.pid for namespace in namespaces]))
        for namespace in namespaces:
            namespace.close()
