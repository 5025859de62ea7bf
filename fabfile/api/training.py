"""Distributed jobs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..config.placeholders import literal_command
from ..errors import InputError
from .base import ClusterBase, Scope, public
from .options import CommandLike, Options, PathLike, Time, assignments
from .workers import OnOutput, as_on_line

if TYPE_CHECKING:
    from ..gang.failure import Failure
    from ..training.layout import NodeRoles, PlannedProcess
    from .run import Run


@dataclass(frozen=True)
class LaunchedJob:
    run: Run | None
    """A job forms a run only if it is detached or has a name."""
    processes: list[PlannedProcess]
    layout: str
    """A table of which process runs where."""
    restarts: int = 0
    failure: Failure | None = None


class TrainingMethods(ClusterBase):
    @public
    def launch(
        self,
        cmd: CommandLike | None = None,
        name: str | None = None,
        *,
        config: PathLike | None = None,
        identity: PathLike | None = None,
        mpi: bool = False,
        server_cmd: CommandLike | None = None,
        scheduler_cmd: CommandLike | None = None,
        preset: str | None = None,
        env: Mapping[str, object] | Sequence[str] | None = None,
        max_restarts: int | None = None,
        timeout: Time | None = None,
        detach: bool = False,
        plan: bool = False,
        no_sync: bool = False,
        on_layout: Callable[[str], None] | None = None,
        on_output: OnOutput | None = None,
    ) -> LaunchedJob:
        """Runs a distributed job to its end or, with `detach`, until it has started. `plan` contacts no node."""
        from ..deploy.sync import Sync, preparing
        from ..gang.recorded import check_new_run
        from ..reports.training import layout_table
        from ..training.job import Job
        from ..training.layout import plan_processes
        from ..training.settings import PLACEHOLDERS, read_settings
        from ..transport.sessions import SessionPool
        from .run import Run

        scope, inventory = self._scope, self._scope.inventory
        options = Options(
            "launch",
            cmd=cmd,
            run=name,
            config=config,
            identity=identity,
            mpi=mpi,
            server_cmd=server_cmd,
            scheduler_cmd=scheduler_cmd,
            preset=preset,
            env=assignments(env),
            max_restarts=max_restarts,
            timeout=timeout,
            detach=detach,
        )
        members = _members(scope, options)
        needs_command = not plan or options.has_command
        settings = read_settings(
            options, options.command(PLACEHOLDERS, scope.say) if needs_command else literal_command(["true"])
        )
        if plan:
            return LaunchedJob(
                None, plan_processes(members), layout_table(members, plan_processes(members), {})
            )
        check_new_run(inventory.project, options.get("run"))
        sync = None if inventory.is_empty or no_sync else Sync(inventory, scope.say)
        with SessionPool([member.node for member in members], inventory.ssh, preparing(sync)) as sessions:
            job = Job(sessions, members, settings, scope.say, as_on_line(on_output))
            layout = layout_table(job.members, job.plan, job.addresses)
            layout += f"\nMPI uses {job.subnet}" if job.subnet else ""
            if on_layout:
                on_layout(layout)
            failure = job.execute(inventory.project, options.get("run"))
        return LaunchedJob(
            Run(scope, job.run.folder) if job.run else None, job.plan, layout, job.restarts, failure
        )


def _members(scope: Scope, options: Options) -> list[NodeRoles]:
    from ..training.layout import as_reached, one_worker_a_slot, read_cluster_file, without_nodes

    if "config" not in options:
        members = one_worker_a_slot(scope.nodes)
    elif scope.names_nodes:
        raise InputError("--config names the nodes itself: leave out --nodes and -H")
    else:
        members = read_cluster_file(scope.inventory, options["config"])
        if scope.choice.get("exclude"):
            # The file's hosts may be excluded even where the inventory does not list them.
            in_file = {"nodes": ",".join(member.alias for member in members), "strangers": True}
            excluded = scope.inventory.excluded(scope.choice | in_file)
            members = without_nodes(members, excluded, options["config"].text())
    return as_reached(members, scope.inventory, options.get("identity"))
