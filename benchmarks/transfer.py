"""Sending code out, and fetching results back."""

import filecmp
import os
import shlex
import shutil
import sysconfig
from pathlib import Path

from .measure import Entry, Scoreboard
from .rig import rig

_OUTPUTS = 10_000


def sync(board: Scoreboard) -> None:
    with rig() as fleet:
        nodes = fleet.grow(18)
        library = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        source = b"".join(path.read_bytes() for path in library)
        names = [f"package{number % 40}/module{number}.py" for number in range(2000)]
        for number, name in enumerate(names):
            fleet.write(name, source[number * 10_000 % (len(source) - 10_000) :][:10_000])

        def afresh() -> None:
            fleet.close_masters()
            homes = [server.home for server in fleet.servers.values()]
            fleet.remove(*(home / name for home in homes for name in ("fabfleet", ".fabfleet", "copy")))

        def arrived() -> None:
            assert filecmp.cmpfiles(fleet.root, fleet.workdir(nodes[-1]), names, shallow=False)[0] == names

        def rsync() -> None:
            fleet.sh(f"for node in {' '.join(nodes)}; do rsync -a -e '{fleet.ssh}' ./ $node:copy/; done")

        def ours() -> None:
            fleet.fabfleet("sync")

        entries = {"serial rsync": Entry(rsync, afresh), "fabfleet": Entry(ours, afresh, arrived)}
        peer_first, first = board.race("2,000 files, 20 MB, to 18 nodes", entries).values()
        rsync()
        os.sync()
        entries = {
            "serial rsync": Entry(rsync),
            "fabfleet, new logins": Entry(ours, fleet.close_masters),
            "fabfleet": Entry(ours),
        }
        peer_again, _, again = board.race("The same, unchanged", entries, short=True).values()
    board.at_most("sync: first ÷ serial rsync", first / peer_first, 0.5)
    board.at_most("sync: unchanged ÷ serial rsync", again / peer_again, 0.1)


def collect(board: Scoreboard) -> None:
    with rig() as fleet:
        nodes = fleet.grow(4, slots=2)
        gate, run, saved = fleet.folder / "gate", fleet.root / "results/run", fleet.folder / "saved"
        command = f"until [ -e {gate} ]; do sleep 0.1; done; echo {{i}} > {{out}}/value"
        fleet.write("sweep.yaml", {"command": command, "grid": {"i": {"range": _OUTPUTS}}})
        fleet.fabfleet("scatter", "--configs", "sweep.yaml", "--run", "run", "--detach")
        gate.touch()
        fleet.assert_no_processes(timeout=600)
        shutil.copytree(run, saved)
        tars = fleet.root / "results/tars"

        def uncollected() -> None:
            fleet.close_masters()
            fleet.remove(run, tars)
            shutil.copytree(saved, run)

        def counted(pattern: str) -> None:
            assert len(list((fleet.root / "results").glob(pattern))) == _OUTPUTS

        def stream(alias: str) -> str:
            (attempts,) = fleet.workdir(alias).glob(".fabfleet/runs/*/*/attempts")
            packing = fleet.remote(alias, f"tar -cf - -C {shlex.quote(str(attempts))} .")
            return f"mkdir -p results/tars/{alias}; {packing} | tar -xf - -C results/tars/{alias}"

        streams = list(map(stream, nodes))
        entries = {
            "one tar stream a node": Entry(
                lambda: fleet.at_once(streams), uncollected, lambda: counted("tars/*/*/value")
            ),
            "fabfleet": Entry(
                lambda: fleet.fabfleet("collect"), uncollected, lambda: counted("run/cells/*/value")
            ),
            "fabfleet, nothing new": Entry(lambda: fleet.fabfleet("collect")),
            "fabfleet --version": Entry(lambda: fleet.fabfleet("--version")),
        }
        tar, ours, idle, start = board.race("10,000 small outputs from 4 nodes", entries, short=True).values()
    board.at_most("collect ÷ tar", ours / tar, 1.25)
    board.at_most("collect with nothing new, beyond starting up ÷ a full one", (idle - start) / ours, 0.1)
