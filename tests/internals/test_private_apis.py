"""One test for each assumption about private parts of TensorFlow and Keras.

Those about clusters (`multi_worker_strategy`, `place_in_cluster`, `post`, `fetch`) need several
processes, and are what tests/training/test_cluster.py runs on. `sum_under_key` is what
tests/engine/test_varying_shapes.py runs on.
"""

import contextlib
import gc
import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers

import tfdist
from tests import cases
from tests.feeds.test_streams import Batches
from tests.support import build_on, compiled, mlp
from tfdist.internals import cluster_api, dataset_api, graphs, keras_api, optimizer_api, tf_api
from tfdist.internals.graphs import operation_types


def test_a_scope_can_be_suspended():
    strategy = tfdist.mirrored(2)
    with strategy.scope():
        with tf_api.outside_strategy():
            assert not isinstance(tf.Variable(1.0), tf.distribute.DistributedValues)
            assert not tf.distribute.has_strategy()
        assert tf.distribute.get_strategy() is strategy


@pytest.mark.parametrize("kept", [False, True])
def test_an_unused_nccl_sum_must_run_only_if_it_is_kept(kept):
    @tf.function(autograph=False)
    def unused():
        with cluster_api.keeping_collectives() if kept else contextlib.nullcontext():
            tf.raw_ops.NcclAllReduce(input=1.0, reduction="sum", num_devices=2, shared_name="a")

    must_run = unused.get_concrete_function().graph.control_outputs
    assert [each.type for each in must_run] == ["NcclAllReduce"] * kept


def test_a_keras_scope_can_be_suspended():
    variable = keras.Variable(1.0)
    with keras.StatelessScope([(variable, 2.0)]):
        with keras_api.outside_keras_scope():
            assert float(variable) == 1
        assert float(variable) == 2


def test_captured_variables_can_be_swapped():
    first, second = tf.Variable(1.0), tf.Variable(10.0)
    function = tf.function(lambda x: first.assign_add(x)).get_concrete_function(tf.TensorSpec([]))
    assert function.captured_inputs[0] is first.handle
    assert graphs.flat(function)([tf.constant(2.0), second.handle]) == 12
    assert first == 1


def test_variables_know_their_strategy():
    model = build_on(2, mlp)
    assert len(keras_api.stored_variable(model.weights[0]).values) == 2
    assert keras_api.variable_strategy(model.weights[0]) is model.distribute_strategy
    assert keras_api.variable_strategy(keras.Variable(1.0)) is None


def test_nested_layers_and_their_generators_are_found():
    dropout = layers.Dropout(0.5, seed=3)
    model = compiled(keras.Sequential([dropout]))
    assert dropout in keras_api.all_layers(model)
    (generator,) = keras_api.seed_generators(model)
    assert keras_api.is_seed_state(generator.state) and generator.get_config()["seed"] == 3


def test_a_dry_run_builds_but_changes_nothing():
    layer = layers.BatchNormalization()
    keras_api.run_without_effect(lambda x: layer(x, training=True), tf.ones([2, 3]))
    assert layer.moving_mean.numpy().tolist() == [0, 0, 0]


def test_compiled_losses_and_metrics():
    model = build_on(None, cases.two_heads)
    y_pred = keras_api.call_model(model, cases.NESTED_X, training=False)
    total = keras_api.compute_loss(model, None, cases.NESTED_Y, y_pred, None, training=False)
    model.compute_metrics(None, cases.NESTED_Y, y_pred)
    terms = keras_api.loss_terms(model, cases.NESTED_Y, y_pred, None)
    assert [(term.weight, term.tracker.name) for term in terms] == [
        (2, "kind_loss"),
        (0.5, "size_loss"),
    ]
    assert float(sum(t.weight * t.loss(t.y_true, t.y_pred) for t in terms)) == pytest.approx(
        float(total)
    )
    measures = keras_api.compiled_losses(model)[1], keras_api.compiled_metrics(model)[1]
    names = [keras_api.wrapped_function(each)[0].__name__ for each in measures]
    assert names == ["mean_absolute_error", "mean_squared_error"]
    assert keras_api.wrapped_function(keras.losses.Dice(axis=1))[1] == {"axis": 1}


def test_each_compile_makes_a_new_loss_tracker():
    model = mlp(metrics=["mae"])
    first = keras_api.loss_tracker(model)
    model.compile("sgd", "mse")
    assert first.name == "loss" and keras_api.loss_tracker(model) is not first
    assert keras_api.results_in_order(model, {"extra": 2, "loss": 1}) == [1, 2]


def test_masks_and_logits_hang_on_tensors():
    output = cases.tagger()(np.array([[1, 0, 0, 0, 0, 0]]))
    assert getattr(output, keras_api.MASK).numpy().sum() == 1
    np.testing.assert_allclose(tf.nn.softmax(getattr(output, keras_api.LOGITS)), output)


def test_a_local_optimizer_shares_state_but_not_settings():
    weight, optimizer = keras.Variable(0.0), optimizers.SGD(0.5, momentum=0.9)
    optimizer.build([weight])
    for _ in range(2):
        optimizer_api.local_optimizer(optimizer, 2.0, {"momentum": 0.5}).apply(
            [tf.constant(1.0)], [weight]
        )
    assert (float(weight), int(optimizer.iterations), optimizer.momentum) == (-2.5, 2, 0.9)
    assert optimizer_api.weights_of(optimizer)[0] is weight
    assert (
        float(optimizer_api.learning_rate_source(optimizers.LossScaleOptimizer(optimizer))) == 0.5
    )


def test_process_wide_state():
    keras.utils.set_random_seed(12)
    tf.constant(0)
    assert tf_api.global_seed() == 12
    assert tf_api.devices_are_listed()
    assert tf_api.devices_are_set_up() and not tf_api.op_determinism_enabled()


def test_a_datasets_stages():
    def numbers():
        yield 1

    rows = tf.data.Dataset.from_tensor_slices([1, 2]).shuffle(2).map(lambda row: -row)
    generated = tf.data.Dataset.from_generator(numbers, output_signature=rows.element_spec)
    stages = dict(dataset_api.stages_of(rows.concatenate(generated).shard(2, 0).cache().repeat()))
    assert {"Repeat", "Cache", "Shard", "Concatenate", "Shuffle"} <= stages.keys()
    assert dataset_api.sliced_tensors(stages["TensorSlice"])[0].numpy().tolist() == [1, 2]
    assert "Neg" in {each.type for each in dataset_api.graphs_of(rows)[0].get_operations()}
    assert dataset_api.generator_function(generated) is numbers
    assert dataset_api.generator_function(rows) is None


def test_an_iterator_goes_back_with_its_datasets_count_of_shuffles():
    rows = tf.data.Dataset.range(20).shuffle(20).batch(20)
    start = dataset_api.iterator_state(iterator := iter(rows))
    expected = [next(iterator), next(iter(rows))]
    dataset_api.restore_iterator(iterator, start)
    np.testing.assert_array_equal([next(iterator), next(iter(rows))], expected)


def test_a_py_dataset_is_read_in_order_by_threads():
    batches = dataset_api.read_in_parallel(Batches(workers=2))
    np.testing.assert_array_equal(np.concatenate([x for x, _ in batches]), cases.X)


def test_variables_that_code_uses():
    first, second = tf.Variable([1, 2]), tf.Variable(1.0)
    assert tf_api.creation_number(first) < tf_api.creation_number(second)
    traced = tf.function(lambda: first + 1).get_concrete_function()
    ((handle, spec),) = graphs.captured_variables(traced)
    assert handle is first.handle and spec == tf.TensorSpec([2], tf.int32)
    with tf_api.watching_variables() as seen:
        second.assign(2.0), traced()
    assert {id(first), id(second)} == set(map(id, seen))


def test_an_operations_output_can_be_replaced():
    def replace(operation):
        if operation.type == "RandomUniform":
            assert graphs.automatic_seeds(operation.graph) == 1
            graphs.retire(operation)
            return tf.fill([3], 7.0)

    @tf.function(autograph=False)
    def draw():
        with graphs.replacing_outputs(replace):
            return tf.random.uniform([3])

    assert draw().numpy().tolist() == [7, 7, 7]
    assert "RandomUniform" not in operation_types(draw.get_concrete_function().graph)


def test_each_seeding_leaves_a_new_mark():
    mark = tf_api.seeding_mark()
    assert tf_api.seeding_mark() is mark
    keras.utils.set_random_seed(0)
    assert tf_api.seeding_mark() is not mark


def test_stock_callbacks(tmp_path):
    assert not keras_api.watches_batches(keras.callbacks.TensorBoard(tmp_path))
    model, backup = mlp(), keras.callbacks.BackupAndRestore(str(tmp_path), delete_checkpoint=False)
    backup.set_model(model)
    backup.on_epoch_end(2)
    backup.on_train_begin()
    assert keras_api.restored_epoch(model) == 3


def test_what_a_checkpoint_reads():
    model = keras.Model(given := keras.Input((1,)), [given * 2, given * 3])
    model.compile(loss=["mse", "mse"], loss_weights=[0.5, 2])
    model.evaluate(np.ones((1, 1)), [np.ones((1, 1))] * 2, verbose=0)
    assert keras_api.loss_weights(model) == [0.5, 2]
    lasting = keras_api.lasting_attributes(keras.callbacks.EarlyStopping())
    assert "wait" in lasting and not {"_model", "params", "min_delta"} & lasting.keys()
    assert set(keras_api.lasting_attributes(keras.callbacks.TensorBoard()).values()) == {0}


def test_an_adjusted_optimizer_is_put_back():
    optimizer = optimizers.SGD(0.5, momentum=0.9)
    with optimizer_api.adjusted(optimizer, 4.0, {"momentum": 0.1}):
        assert (float(optimizer.learning_rate), optimizer.momentum) == (2, 0.1)
    assert (float(optimizer.learning_rate), optimizer.momentum) == (0.5, 0.9)


def test_the_arguments_of_a_stock_fit():
    seen = []
    look = keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: seen.append(keras_api.stock_fit_argument("initial_epoch"))
    )
    mlp().fit(np.ones((1, 4)), np.ones((1, 2)), initial_epoch=3, verbose=0, callbacks=[look])
    assert seen == [3] and keras_api.stock_fit_argument("initial_epoch") is None


def test_random_state_is_kept():
    def draws(between):
        keras.utils.set_random_seed(1)
        keras.random.normal(())
        with keras_api.keeping_random_state():
            between()
        return float(keras.random.normal(())), np.random.rand()

    assert draws(lambda: (keras.random.normal(()), np.random.rand())) == draws(lambda: None)


def test_a_replica_view_writes_to_one_copy():
    with (strategy := tfdist.mirrored(2)).scope():
        variable = tf.Variable(0, dtype=tf.int64, aggregation=tf.VariableAggregation.SUM)

    def write():
        replica = tf.distribute.get_replica_context()
        view = tf_api.replica_view(variable, replica)
        view.assign(tf.cast(replica.replica_id_in_sync_group, tf.int64) + 1)

    tf.function(lambda: strategy.run(write), autograph=False)()
    assert [int(copy) for copy in variable.values] == [1, 2]


@pytest.mark.parametrize("name", ["a [1]*.jpg", "é", os.fsdecode(b"caf\xe9")])
def test_a_file_is_read_whole_by_any_name(tmp_path, name):
    (tmp_path / name).write_bytes(content := bytes(range(256)) * 5000)
    assert tf_api.file_content(str(tmp_path / name)) == content
    with pytest.raises(tf.errors.NotFoundError):
        tf_api.file_content(str(tmp_path / "missing"))


def test_a_device_plugin_is_looked_for():
    with pytest.raises((OSError, tf.errors.NotFoundError)):
        tf_api.load_device_plugin(__file__)


def test_a_dataset_tells_its_batch_size():
    rows = tf.data.Dataset.range(100)
    assert dataset_api.batch_size_of(rows) is None
    assert dataset_api.batch_size_of(rows.batch(4).map(tf.negative).repeat().prefetch(1)) == 4
    assert dataset_api.batch_size_of(rows.batch(4).unbatch().padded_batch(7)) == 7


def test_a_renamed_function_runs_with_its_loops_and_outlives_its_original():
    def rename(definition, new_names):
        for node in definition.node_def:
            for called in (value.func for value in node.attr.values() if value.HasField("func")):
                called.name = new_names[called.name]
        definition.signature.name += "_renamed"

    total = tf.Variable(0.0)

    def count_up(last):
        for step in tf.range(last):
            total.assign_add(step)
        return {"total": total.read_value()}

    function = tf.function(count_up).get_concrete_function(tf.TensorSpec([]))
    twin = graphs.redefined(function, rename)
    del function
    gc.collect()
    assert twin([tf.constant(4.0), total.handle]) == {"total": 6}
    assert tf.function(lambda: twin([tf.constant(3.0), total.handle]))() == {"total": 9}
