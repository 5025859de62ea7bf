"""Your own tasks beside fabfleet's. Copy this next to a hosts.yaml, and run `inv --list`."""

import shlex

from fabfleet import Cluster
from fabfleet import ns as fleet_tasks
from invoke import Collection, Exit, task


@task(help={"file": "A path in the project.", "nodes": "Only these nodes."})
def checksums(c, file, nodes=None):
    """Check that each node's copy of a file is the same as ours."""
    command = f"cksum < {shlex.quote(file)}"
    ours = c.run(command, hide=True).stdout

    def is_same(connection):
        with connection.cd(connection.node.workdir):
            return connection.run(command, hide=True, warn=True, in_stream=False).stdout == ours

    answers = Cluster(nodes=nodes).group(config=c.config).each(is_same)
    for alias, answer in answers.items():
        print(f"{alias}:", {True: "same", False: "differs"}.get(answer, answer))
    if any(answer is not True for answer in answers.values()):
        raise Exit(code=1)


@task
def system_info(c, nodes=None):
    """Fetch a description of each node into info/."""
    with Cluster(nodes=nodes).group(config=c.config) as group:
        group.run("{ uname -a; df -h .; } > system.txt")
        group.get("system.txt", "info/{host}/")
        group.run("rm system.txt")


ns = Collection(*fleet_tasks.tasks.values(), checksums, system_info)
