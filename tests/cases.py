"""Things that people compile. Each case is the arguments of `assert_fits_like_keras`."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, losses, metrics, ops, optimizers

from tests.support import compiled, integers, mlp, normal, regression_data

ROWS = 37  # In batches of 16, the last has 5 rows.
X, Y = regression_data(ROWS)
LABELS = integers(3, ROWS)
BITS = (Y > 0).astype("float32")
ROW_WEIGHTS = np.abs(normal(ROWS, seed=2)) * (np.arange(ROWS) % 5 > 0)
TOKENS = (1 + integers(8, ROWS, 6)) * (np.arange(6) <= integers(6, ROWS, 1, seed=1))
TAGS = integers(3, ROWS, 6, seed=2)

CASES = {}


def case(name, build, x=X, y=Y, **options):
    CASES[name] = {"build": build, "x": x, "y": y, **options}


def classifier(**options):
    options.setdefault("loss", "sparse_categorical_crossentropy")
    return compiled(layers.Dense(6, "tanh"), layers.Dense(3, "softmax"), **options)


def sigmoid_mlp(**options):
    return compiled(layers.Dense(6, "tanh"), layers.Dense(2, "sigmoid"), **options)


def tagger(mask_zero=True, **options):
    options.setdefault("loss", "sparse_categorical_crossentropy")
    stack = layers.Embedding(9, 4, mask_zero=mask_zero), layers.Dense(3, "softmax")
    return compiled(*stack, shape=(6,), dtype="int32", **options)


# Optimizers and their options.

for (
    _name
) in "Adadelta Adafactor Adagrad Adam AdamW Adamax Ftrl Lamb Lion Muon Nadam RMSprop".split():  # noqa: SIM905
    case(_name, lambda name=_name: mlp(getattr(optimizers, name)(0.01)))
for _options in (
    {"nesterov": True, "weight_decay": 0.1},
    {"clipvalue": 0.05},
    {"global_clipnorm": 0.1},
    {"use_ema": True, "ema_momentum": 0.8, "ema_overwrite_frequency": 4},
    {"gradient_accumulation_steps": 2, "clipnorm": 0.1},
    {"loss_scale_factor": 128.0},
):
    case("+".join(_options), lambda o=_options: mlp(optimizers.SGD(0.05, momentum=0.9, **o)))
case("schedule", lambda: mlp(optimizers.SGD(optimizers.schedules.CosineDecay(0.1, 5))))
case(
    "loss_scale_optimizer",
    lambda: mlp(optimizers.LossScaleOptimizer(optimizers.SGD(0.05), dynamic_growth_steps=2)),
)


def sparing_biases():
    optimizer = optimizers.AdamW(0.05, weight_decay=0.9)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return mlp(optimizer)


class SignDescent(optimizers.Optimizer):
    def __init__(self, step):  # There is no get_config for this argument.
        super().__init__(learning_rate=step)

    def update_step(self, gradient, variable, learning_rate):
        self.assign_sub(variable, learning_rate * ops.tanh(10 * gradient))


case("exclude_from_weight_decay", sparing_biases)
case("custom_optimizer", lambda: mlp(SignDescent(0.01)))

# Losses.

for _reduction in ("sum", "mean", "mean_with_sample_weight"):
    case(
        f"reduction_{_reduction}",
        lambda r=_reduction: mlp(optimizers.SGD(0.01), loss=losses.MeanSquaredError(reduction=r)),
        sample_weight=ROW_WEIGHTS,
    )
case(
    "reduction_none",
    lambda: mlp(optimizers.SGD(0.01), loss=losses.MeanSquaredError(reduction=None)),
)
case("dice", lambda: sigmoid_mlp(loss=losses.Dice(), metrics=["binary_accuracy"]), y=BITS)
case("dice_for_each_row", lambda: sigmoid_mlp(loss=losses.Dice(axis=1)), y=BITS)
case("scalar_loss", lambda: mlp(loss=lambda y, p: ops.sqrt(ops.mean((y - p) ** 2))))
case(
    "contrastive_loss",
    lambda: mlp(loss=lambda y, p: ops.logsumexp(p @ ops.transpose(y), 1) - ops.sum(p * y, 1)),
)
case(
    "custom_loss_on_saturated_softmax",
    lambda: compiled(
        layers.Dense(3, "softmax"),
        optimizer=optimizers.SGD(1e-3),
        loss=lambda y, p: losses.sparse_categorical_crossentropy(y, p),
    ),
    x=30 * X,
    y=LABELS,
)
case(
    "output_of_rank_one",
    lambda: compiled(layers.Dense(1), layers.Reshape(()), metrics=["mae"]),
    y=Y[:, 0],
    sample_weight=ROW_WEIGHTS,
)
case("class_weight", classifier, y=LABELS, class_weight={0: 3.0, 2: 0.5})
case(
    "class_weight_one_hot",
    lambda: classifier(loss="categorical_crossentropy"),
    y=np.eye(3)[LABELS],
    class_weight={1: 4.0},
)


class Penalty(layers.Layer):
    def call(self, x):
        self.add_loss(0.1 * ops.mean(x**2))
        self.add_loss(0.01 * ops.abs(x[:, 0]))  # Keras sums this one over the rows.
        return x


def regularised(**options):
    dense = layers.Dense(
        6,
        "tanh",
        kernel_regularizer="l2",
        activity_regularizer="l1",
        kernel_constraint=keras.constraints.MaxNorm(0.7),
    )
    return compiled(dense, Penalty(), layers.Dense(2, "sigmoid"), **options)


case("regularisers", regularised)
case("only_add_loss", lambda: regularised(loss=None), y=None)
case("regularisers_and_dice", lambda: regularised(loss=losses.Dice()), y=BITS)

# Masks and sparse gradients.

case("mask", lambda: tagger(metrics=["accuracy"]), TOKENS, TAGS)
case(
    "mask_and_weights",
    lambda: tagger(
        loss=losses.SparseCategoricalCrossentropy(reduction="mean_with_sample_weight"),
        weighted_metrics=["accuracy"],
    ),
    TOKENS,
    TAGS,
    sample_weight=np.abs(normal(ROWS, 6)),
)
case(
    "mask_and_custom_loss",
    lambda: tagger(loss=lambda y, p: 2 * losses.sparse_categorical_crossentropy(y, p)),
    TOKENS,
    TAGS,
)
case(
    "ignore_class",
    lambda: classifier(loss=losses.SparseCategoricalCrossentropy(ignore_class=1)),
    y=np.where(np.arange(ROWS) < 7, 1, LABELS),
)
case("sparse_adam", lambda: tagger(False, optimizer=optimizers.Adam(0.01)), TOKENS, TAGS)
case(
    "masked_lstm",
    lambda: compiled(
        layers.Embedding(9, 4, mask_zero=True),
        layers.LSTM(3),
        layers.Dense(2),
        shape=(6,),
        dtype="int32",
    ),
    TOKENS,
)


case("lstm_under_xla", lambda: compiled(layers.LSTM(2), shape=(2, 2)), X.reshape(ROWS, 2, 2))


class Positions(layers.Layer):
    def __init__(self):
        super().__init__()
        self.table = layers.Embedding(8, 4)

    def build(self, shape):
        self.table.build(shape[1:2])

    def call(self, x):
        return x + self.table(ops.arange(ops.shape(x)[1]))


def positional(length=6):
    stack = layers.Embedding(9, 4), Positions(), layers.GlobalAveragePooling1D(), layers.Dense(2)
    return compiled(*stack, shape=(length,), dtype="int32", optimizer=optimizers.Adam(0.01))


def batches_of_many_lengths():
    starts = range(0, ROWS, 6)
    batches = [(TOKENS[i : i + 6, : 1 + n % 6], Y[i : i + 6]) for n, i in enumerate(starts)]
    signature = tf.TensorSpec([None, None], tf.int32), tf.TensorSpec([None, 2])
    dataset = tf.data.Dataset.from_generator(lambda: batches, output_signature=signature)
    return dataset.apply(tf.data.experimental.assert_cardinality(len(batches)))


case("position_embedding", positional, TOKENS)
case("variable_length", lambda: positional(None), batches_of_many_lengths(), None)

# Metrics.


class LargestError(metrics.Metric):
    def __init__(self):
        super().__init__(name="largest")
        self.largest = self.add_variable((), keras.initializers.Constant(-np.inf))

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.largest.assign(ops.maximum(self.largest, ops.max(y_pred - y_true) - 10))

    def reset_state(self):
        self.largest.assign(-np.inf)

    def result(self):
        return self.largest * 1


def batch_dice(y, p):
    return 2 * ops.sum(y * p) / ops.sum(y + p)


class Tracking(layers.Layer):
    def __init__(self):
        super().__init__()
        self.size = metrics.Mean(name="size")

    def build(self, shape):
        self.calls = self.add_weight((), "zeros", dtype="int64", trainable=False)

    def call(self, x):
        self.size.update_state(ops.abs(x))
        self.calls.assign_add(1)
        return x


case(
    "keras_metrics",
    lambda: sigmoid_mlp(
        loss="binary_crossentropy",
        metrics=[
            metrics.AUC(name="auc"),
            metrics.F1Score(threshold=0.5, name="f1"),
            metrics.R2Score(name="r2"),
            metrics.BinaryIoU(name="iou"),
        ],
        weighted_metrics=[metrics.Precision(name="p"), metrics.RootMeanSquaredError()],
    ),
    y=BITS,
    sample_weight=ROW_WEIGHTS,
    validation_data=(X[:3], BITS[:3], ROW_WEIGHTS[:3]),
)
case(
    "custom_metrics",
    lambda: sigmoid_mlp(metrics=[batch_dice, LargestError()]),
    y=BITS,
    validation_split=0.3,
)
case("layer_metric", lambda: compiled(layers.Dense(2), Tracking()))
case(
    "layer_metric_and_dice",
    lambda: compiled(layers.Dense(2, "sigmoid"), Tracking(), loss="dice"),
    y=BITS,
)

# Structures and kinds of model.


def two_heads(second_loss="mae"):
    inputs = {
        "real": keras.Input((4,)),
        "flag": keras.Input((1,), dtype="bool"),
        "byte": keras.Input((2,), dtype="uint8"),
    }
    hidden = layers.Dense(5, "tanh")(
        ops.concatenate([ops.cast(v, "float32") for v in inputs.values()], 1)
    )
    outputs = {
        "kind": layers.Dense(3, "softmax", name="kind")(hidden),
        "size": layers.Dense(2, name="size")(hidden),
    }
    model = keras.Model(inputs, outputs)
    model.compile(
        optimizers.SGD(0.05),
        {"kind": "sparse_categorical_crossentropy", "size": second_loss},
        loss_weights={"kind": 2.0, "size": 0.5},
        metrics={"kind": ["accuracy"], "size": ["mse"]},
    )
    return model


NESTED_X = {
    "real": X.astype("float64"),
    "flag": X[:, :1] > 0,
    "byte": integers(3, ROWS, 2).astype("uint8"),
}
NESTED_Y = {"kind": LABELS, "size": Y}
# Keras weights each output's logged loss by rows only in some batches, so those are not compared.
_HEADS = {"x": NESTED_X, "y": NESTED_Y, "ignored_logs": ["kind_loss", "size_loss"]}
case("nested", two_heads, **_HEADS, sample_weight={"kind": ROW_WEIGHTS, "size": 1 + ROW_WEIGHTS})
case("nested_and_coupled", lambda: two_heads(lambda y, p: ops.std(y - p)), **_HEADS)


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = layers.Dense(6, "tanh"), layers.Dense(2)

    def call(self, x):
        return self.out(self.hidden(x))


class OwnLoss(Subclassed):
    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return ops.std(y - y_pred + x[:, :2]) + 0.1 * ops.sum(self.out.kernel**2)


class Stashing(Subclassed):
    def call(self, x):
        self.__dict__["last_hidden"] = self.hidden(x)
        return self.out(self.last_hidden)

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return ops.mean((y - y_pred) ** 2) + ops.std(self.last_hidden)


class CountingRows(Subclassed):
    def call(self, x):
        return super().call(x + tf.zeros([x.shape[0], 1]))


def subclassed(kind, loss="mse"):
    model = kind()
    model.compile(optimizers.SGD(0.05), loss)
    return model


def frozen():
    return compiled(
        layers.Dense(6, trainable=False),
        layers.BatchNormalization(trainable=False),
        layers.Dense(2),
    )


def stateful():
    model = keras.Sequential([keras.Input(batch_shape=(8, 2, 2)), layers.GRU(2, stateful=True)])
    model.compile(optimizers.SGD(0.1), "mse")
    return model


def synchronized():
    normalise = layers.BatchNormalization(synchronized=True, momentum=0.8)
    return compiled(
        layers.Dense(6, use_bias=False), Penalty(), normalise, layers.Dense(2), metrics=["mae"]
    )


class Doubled(layers.Layer):
    def call(self, x):
        return tf.ensure_shape(tf.numpy_function(lambda a: 2 * a, [x], x.dtype), x.shape)


def reading_words():
    lookup = layers.StringLookup(vocabulary=["a", "b", "é"], output_mode="multi_hot")
    return compiled(lookup, layers.Dense(2), shape=(2,), dtype="string")


case("unbuilt", lambda: subclassed(Subclassed))
case("own_compute_loss", lambda: subclassed(OwnLoss, None), validation_data=(X, Y))
case("tensor_left_on_model", lambda: subclassed(Stashing, None))
case("static_batch_axis", lambda: subclassed(CountingRows), X[:32], Y[:32])
case("frozen", frozen)
case(
    "stateful_rnn", stateful, X[:32].reshape(32, 2, 2), Y[:32], batch_size=8, validation_split=0.25
)
case("synchronized_batch_norm", synchronized, X[:34], Y[:34], validation_data=(X, Y), atol=1e-5)
case("not_for_xla", lambda: compiled(Doubled(), layers.Dense(2)))
case("strings", reading_words, tf.constant(np.array(["a", "b", "é", "?"])[integers(4, ROWS, 2)]))
case("run_eagerly", lambda: regularised(run_eagerly=True, metrics=["mae"]))
case(
    "validation_options",
    mlp,
    validation_data=(X, Y),
    validation_batch_size=5,
    validation_steps=3,
    validation_freq=[2],
    epochs=3,
    initial_epoch=1,
)
