"""What the commands' ranks tell each other."""

from typing import Any

import wholestore as ws
from wholestore.comm.communicator import job_of


def from_all(comm: ws.Communicator, value: Any) -> list[Any]:
    """Collective. Every rank's value, which JSON can carry."""
    with job_of(comm, "sharing a value").vote("sharing a value") as vote:
        values = vote.share(value)
    return values.value
