"""What `bootstrap` or `teardown` was asked for, checked before the provider is called."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ..common.errors import describe
from ..config.value import Section, Value
from ..errors import FleetError, InputError, Say
from ..inventory.inventory import Inventory
from ..inventory.node import existing_file
from .addresses import api_url, job_id
from .host_keys import Consent
from .hosts_file import HostsFile
from .members import RUNTIMES, Member, Rental
from .provider import read_manifest, request_manifest
from .runs import RunFinder
from .settings import read_settings

BILLING = "Billing goes on until the job is stopped at the provider."


class RentalTask:
    def __init__(self, flags: Section, inventory: Inventory, consent: Consent, say: Say) -> None:
        self._flags = flags
        self._inventory = inventory
        self._consent = consent
        self._say = say
        self._job = job_id(flags.required("job"))
        self._ssh = replace(inventory.ssh, identity=_key_file(flags.required("identity")))
        if ("api" in flags) == ("manifest" in flags):
            raise InputError("give either --api URL or --manifest FILE")
        self._api = flags.optional("api", api_url)
        self._file = flags.optional("manifest", lambda value: Path(value.text()).expanduser())
        self._runtime = flags.read("runtime", lambda value: value.choice(RUNTIMES), RUNTIMES[0])
        self._settings = read_settings(inventory.keys.or_blank("bootstrap"))

    def bootstrap(self) -> list[Member]:
        hosts = self._flags.optional("write-hosts", lambda flag: HostsFile(flag, self._job))
        rental = self._rental()

        def write_hosts() -> None:
            if hosts:
                hosts.write(rental.members, self._inventory, self._ssh, self._file, self._say)

        rental.start(once_checked=write_hosts)
        return rental.members

    def teardown(self, finder: RunFinder) -> list[Member]:
        rental = self._rental()
        rental.stop(finder)
        return rental.members

    def _rental(self) -> Rental:
        if self._file:
            manifest = read_manifest(self._file, self._job, self._settings)
        else:
            manifest = request_manifest(str(self._api), self._job, self._settings)
        return Rental(manifest, self._settings, self._runtime, self._ssh, self._consent, self._say)


def _key_file(value: Value) -> str:
    path = existing_file(value, Path.cwd())
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        raise value.error(f"{path} is not a key file that you can read")
    return path


@contextlib.contextmanager
def reminding_of_billing(say: Say) -> Iterator[None]:
    """The provider goes on billing after any failure here, so each one says so."""
    try:
        yield
    except FleetError as error:
        raise type(error)(f"{error}\n{BILLING}") from None
    except OSError as error:
        raise FleetError(f"{describe(error)}\n{BILLING}") from None
    except KeyboardInterrupt:
        say(BILLING)
        raise
