"""Tasks: bootstrap and teardown."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .task import INVENTORY, Flag, task

if TYPE_CHECKING:
    from ..rental.request import Request
    from .flags import Flags

_FLAGS = (
    Flag("job", "The job's UUID at the provider."),
    Flag("identity", "The private SSH key that the rented nodes accept. It stays on this machine."),
    Flag("api", "The provider's URL, to ask for the manifest with $FABFLEET_API_KEY or $EMT_API_KEY."),
    Flag("manifest", "A JSON file with the manifest, instead of --api."),
    Flag("runtime", "docker (the default), podman, or none for rentals that are containers already."),
    Flag("accept-new-keys", "Trust unknown host keys without asking. A changed key is still refused.", bool),
    INVENTORY,
    Flag("json", "Changes nothing: stdout is always one JSON document.", bool),
)


@task(*_FLAGS, Flag("write-hosts", "Write an inventory of the nodes and their GPUs to this new file."))
def bootstrap(flags: Flags) -> int:
    """Start a provider's job on its rented nodes, without giving them your keys."""
    from ..rental.request import BILLING, reminding_of_billing
    from .console import say
    from .rental_output import show_start

    with reminding_of_billing(say):
        request = _request(flags)
        teardown_command = request.teardown_command(_program())
        try:
            members = request.bootstrap()
        except KeyboardInterrupt:
            say(f"\nAny node that had started keeps running. To stop the job there: {teardown_command}")
            raise
    show_start(members, teardown_command)
    say(BILLING)
    return 0 if all(member.is_well for member in members) else 1


@task(*_FLAGS, Flag("write-hosts", "Ignored, so that bootstrap's flags can be given again."))
def teardown(flags: Flags) -> int:
    """Stop a job on its rented nodes for good, keeping its folder. Billing goes on."""
    from ..rental.request import BILLING, reminding_of_billing
    from .console import say
    from .rental_output import show_stop

    with reminding_of_billing(say):
        members = _request(flags).teardown()
    show_stop(members)
    say(BILLING)
    return 1 if any(member.error for member in members) else 0


def _request(flags: Flags) -> Request:
    import functools

    from ..errors import InputError
    from ..rental.request import Request
    from .console import say
    from .rental_output import ask_about_keys

    if flags.names_nodes:
        raise InputError("-H does not apply: the manifest names the nodes")
    consent = functools.partial(ask_about_keys, accept="accept-new-keys" in flags)
    return Request(flags, flags.inventory, consent, say)


def _program() -> str:
    import os
    import sys

    name = os.path.basename(sys.argv[0])
    return name if name in ("inv", "invoke", "fab") else "fabfleet"
