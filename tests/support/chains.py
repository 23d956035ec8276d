"""Chains of incremental saves in tiny tables."""

from unittest import mock

import wholestore as ws
from wholestore.persist.writing import compaction


def save_uncompacted(path, objects, **options):
    """As if files cost nothing to open, which for a tiny table is most of a load."""
    with mock.patch.object(compaction, "_RANK_COST", 2**30):
        if saving := ws.save(path, objects, **{"incremental": True, **options}):
            saving.wait()
