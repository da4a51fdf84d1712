"""Fused forms of whole patterns of operations, such as attention and its gradient.

To add one, write a `Fusion` and list it here.
"""

import keras

from tfdist.engine.fusions.attention import FusedAttention
from tfdist.engine.fusions.base import Fusion
from tfdist.engine.fusions.classes import ManyClasses
from tfdist.engine.fusions.lookup import FusedLookup
from tfdist.engine.fusions.recurrent import FusedRecurrence
from tfdist.engine.fusions.warp import FusedWarp
from tfdist.engine.fusions.weight_gradient import WeightGradient
from tfdist.engine.variables import ReplicaVariables

FUSIONS: tuple[Fusion, ...] = (
    FusedAttention(),
    FusedRecurrence(),
    WeightGradient(),
    ManyClasses(),
    FusedWarp(),
)


def fusions_for(
    model: keras.Model, variables: ReplicaVariables, for_gpu: bool
) -> tuple[Fusion, ...]:
    """A CPU gains only from the look-up, without which XLA could not compile the loop."""
    return (*(FUSIONS if for_gpu else ()), FusedLookup(model, variables))
