"""Packs factories or a model for workers, with what they need of this process."""

from __future__ import annotations

import secrets
import sys
from collections.abc import Sequence
from typing import Any

from rlmesh._api.hosting import Order
from rlmesh._api.shipping.packing import pack


def orders_for(things: Sequence[Any], shares_files: bool) -> list[Order]:
    """One for each thing. All share a shipment and a fresh token."""
    shipment, token = pack(things, shares_files=shares_files), secrets.token_urlsafe(32)
    return [
        Order(shipment=shipment, index=index, argv=sys.argv, token=token)
        for index in range(len(things))
    ]
