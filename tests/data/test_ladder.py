"""The lengths that sequences are padded to."""

from tfdist.data.ladder import rung


def test_a_length_goes_to_the_least_rung_that_holds_it():
    rungs = [8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512]
    for length in range(513):
        assert rung(length) == min(r for r in rungs if r >= length)
