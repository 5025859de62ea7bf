"""Looks at a fleet's peers from outside."""

import re

from .waiting import wait_until


def allow_peers(fleet, how="yes", **sections):
    fleet.settings["peers"] = how
    fleet.configure(**sections)


def peers(fleet):
    """Each peer's pid, by its node."""
    found = {pid: line for pid, line in fleet.processes().items() if "peers.process import" in line}
    return {line.split("/")[-1].strip(): pid for pid, line in found.items()}


def wait_until_linked(fleet, *aliases):
    def has_roster(alias):
        return any(fleet.workdir(alias).glob(f".fabfleet/runs/*/{alias}/peers/roster.json"))

    wait_until(lambda: all(map(has_roster, aliases)), "the nodes to be linked")


def open_ports(lan, alias):
    """The addresses at which something other than sshd listens."""
    listening = re.findall(r"^LISTEN +\d+ +\d+ +(\S+):(\d+)", lan.network.hosts[alias].sh("ss -ltnH"), re.M)
    return [(address, int(port)) for address, port in listening if port != "22"]


def isolate(lan, alias, *, but=()):
    for other in lan.network.addresses.keys() - {alias, *but}:
        lan.network.cut(alias, other)
