"""An entry that runs as a plain process is detached work."""

import json
import sys

from support.logind import WARNING, kill_at_logout
from support.rental import JOB, sample_manifest


def test_bootstrap_warns_before_it_starts_on_a_node_that_kills_detached_work(lan):
    server = lan.add_node("rented", listed=False)
    kill_at_logout(lan, "rented")
    lan.configure(bootstrap={"python": sys.executable})
    # Nothing serves the runtime on the node's own loopback, so the step after the warning fails.
    manifest = sample_manifest("http://127.0.0.1:8000") | {"members": [{"index": 0, "ssh": server.address}]}
    lan.write("job.json", json.dumps(manifest))
    flags = ["--job", JOB, "--identity", lan.key, "--manifest", "job.json", "--runtime", "none"]
    before, _, after = lan.run("bootstrap", *flags, expect=1).stderr.partition("Fetching the runtime")
    assert f"Warning: node0: {WARNING}" in before and "cannot fetch" in after
