import tensorflow as tf

from tfdist.internals.stateless_draws import SeedCounter


def test_each_run_of_a_graph_counts_its_seeds_for_itself():
    @tf.function
    def seeds(seed):
        counter = SeedCounter(seed)
        return tf.map_fn(lambda _: counter.next(), tf.zeros(3), fn_output_signature=tf.int64)

    first, again, other = (seeds(tf.constant([n, 2])).numpy().tolist() for n in (1, 1, 2))
    assert first == again and len({tuple(each) for each in first + other}) == 6
