"""Measuring real processes: whose they are, and what they use."""

import subprocess
import sys

from fabfile.agent.other_people import Meter

SPIN = """import sys, time
print(flush=True); sys.stdin.readline()
began = time.process_time()
while time.process_time() < began + 0.4: pass
print(flush=True); sys.stdin.readline()"""


def test_our_own_cells_do_not_count_as_other_peoples_load():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", SPIN], start_new_session=True, **pipes) as child:
        child.stdout.readline()
        ours, theirs = Meter(), Meter()
        assert ours.read([child.pid]) is None and theirs.read([]) is None
        child.stdin.write(b"\n")
        child.stdout.readline()
        assert ours.read([child.pid]).cores < theirs.read([]).cores
