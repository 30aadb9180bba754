"""Choices of the tracer that change a model's graph. A plan records them, so that it keeps fitting its model."""

from collections.abc import Iterable
from enum import StrEnum

from autopar.errors import PlanError


class Feature(StrEnum):
    SHARED_MARKS = "shared-marks"  # layers that get one mask share its marks
    GENERAL_ATTENTION = "general-attention"  # attention with dropout or a learned bias is one operator
    WIDE_NORMS = "wide-norms"  # under CUDA's autocast, `rms_norm` and `linalg`'s norms follow torch's policy too
    ROLLED_LOOPS = "rolled-loops"  # a function that loops over positions is one operator
    ROUTED_ROWS = "routed-rows"  # grouped matmuls and `masked_scatter` take forms that split
    ROUTED_EXPERTS = "routed-experts"  # a layer of experts is one operator
    PICKED_TOKEN = "picked-token"  # only the token that the model picks goes through the last layers
    NARROW_VALUES = "narrow-values"  # attention whose values are narrower than its keys is one operator
    SETTLED_ORDER = "settled-order"  # masks and tables that are made in the order of a set get one order
    LIVE_TOKENS = "live-tokens"  # matmuls are told which tokens can reach the loss
    REAL_FLOAT8 = "real-float8"  # only matmuls that gain from it on a GPU run in float8


def features_for(device_type: str) -> frozenset[Feature]:
    """On a CPU, Inductor's code for plain operators beats `general_attention`, and marks need no preparing.

    On a GPU, the host would have to wait for the card to learn which tokens are live.
    """
    others = (
        {Feature.LIVE_TOKENS}
        if device_type == "cuda"
        else {Feature.SHARED_MARKS, Feature.GENERAL_ATTENTION, Feature.REAL_FLOAT8}
    )
    return frozenset(Feature) - others


def parse_features(names: Iterable[str]) -> frozenset[Feature]:
    try:
        return frozenset(map(Feature, names))
    except ValueError as error:
        raise PlanError(f"the plan is from a newer autopar: {error}. Upgrade it.") from None
