"""Faster ways to compute single operations. To add one, write a `Rewrite` and list it here."""

from tfdist.engine.rewrites.base import Rewrite
from tfdist.engine.rewrites.column_sum import ColumnSum
from tfdist.engine.rewrites.key_once import KeyOnce
from tfdist.engine.rewrites.pool_gradient import PoolGradient
from tfdist.engine.rewrites.row_sum import RowSum
from tfdist.engine.rewrites.small_product import SmallProduct
from tfdist.engine.rewrites.sparse_rows import SparseRows
from tfdist.engine.rewrites.uniform import HashedUniform

REWRITES: tuple[Rewrite, ...] = (
    PoolGradient(),
    SmallProduct(),
    HashedUniform(),
    KeyOnce(),
    SparseRows(),
    RowSum(),
    ColumnSum(),
)
