import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import keras
import pytest
import tensorflow as tf
from hypothesis import settings

from tfdist.strategies import unused

pytest_plugins = ["tfdist.testing.fixtures"]
pytest.register_assert_rewrite("tests.support")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A GPU would otherwise multiply with 10 bits of mantissa, which hides any fault below 1e-3.
tf.config.experimental.enable_tensor_float_32_execution(False)


@pytest.fixture(autouse=True, scope="session")
def own_cache_folder(tmp_path_factory):
    os.environ["TFDIST_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def fresh_keras():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")
    unused.offer(tf.distribute.get_strategy())
    # TensorFlow keeps millions of objects from old traces, which each collection would walk.
    gc.collect()
    gc.freeze()
