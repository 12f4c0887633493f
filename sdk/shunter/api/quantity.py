"""Kubernetes quantities, such as `500m` and `20Gi`."""

import re
from decimal import Decimal
from typing import Annotated

from pydantic import PlainValidator, WithJsonSchema

# The kubernetes package has a parser, but importing it takes longer than all of `shunter plan`.
_FACTORS = {
    **{unit: Decimal(1000) ** power for power, unit in enumerate([*"num", "", *"kMGTPE"], -3)},
    **{f"{unit}i": Decimal(1024) ** power for power, unit in enumerate("KMGTPE", 1)},
}
_QUANTITY = re.compile(r"\+?((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?)([numkMGTPE]|[KMGTPE]i|)")


def amount(quantity: object) -> Decimal:
    if not (match := _QUANTITY.fullmatch(str(quantity)[:64])):
        raise ValueError("must be a quantity, such as 2, 500m or 16Gi")
    return Decimal(match[1]) * _FACTORS[match[2]]


def _checked(quantity: object) -> object:
    if amount(quantity) >= 2**63:
        raise ValueError("is more than Kubernetes can count; check its unit")
    return quantity


# Untyped in the CRD: int-or-string would refuse the `cpu: 0.5` that a pod accepts.
Quantity = Annotated[int | float | str, PlainValidator(_checked), WithJsonSchema({})]
