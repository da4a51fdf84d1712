"""The few lengths that sequences are padded to, so that XLA compiles few shapes."""


def rung(length: int) -> int:
    """Returns the least of 8, 16, 32, 48, 64, 96, 128, 192, 256, ... that holds `length`.

    From 32 on there are two rungs to each doubling, so padding adds less than a half.
    """
    power = max(8, 1 << (length - 1).bit_length())
    between = power * 3 // 4
    return between if power > 32 and length <= between else power
