"""The workloads that are timed, by name and in groups."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks.workloads import attention, convolutional, dense, generative, recurrent, synthetic
from benchmarks.workloads.workload import PRECISIONS, Workload, functional

__all__ = ["GROUPS", "PLAIN", "PRECISIONS", "REAL", "UNTUNED", "WORKLOADS", "Workload"]

_Logits = Callable[[Any, Any], Any]
_BFLOAT16 = "mixed_bfloat16"

# The three numbers that follow a model and its data are the batch size, and the steps in an epoch
# on a CPU and on a GPU.


def _on_patterns(
    logits: _Logits, shape: tuple[int, ...], *counts: Any, labelled: int = 0
) -> Workload:
    draw = partial(synthetic.patterns, shape, labelled=labelled)
    return Workload(functional(logits, shape), draw, *counts)


def _on_photos(logits: _Logits, side: int, *counts: Any, **traits: Any) -> Workload:
    shape = side, side, 3
    draw = partial(synthetic.tinted_images, shape)
    return replace(Workload(functional(logits, shape), draw, *counts), **traits)


def _on_tokens(logits: _Logits, length: int, share: float, *counts: Any, **traits: Any) -> Workload:
    draw = partial(synthetic.marked_tokens, length, share)
    return replace(Workload(functional(logits, (length,), "int32"), draw, *counts), **traits)


def _on_varying_lengths(size: attention.Size, lengths: tuple[int, int], *counts: Any) -> Workload:
    model = functional(partial(attention.classifier, size, mask_zero=True), (None,), "int32")
    draw = partial(synthetic.varying_batches, *lengths)
    return replace(Workload(model, draw, *counts), learning_rate=2e-4, feed="batches")


def _generative(model: Callable[[Any], Any], *counts: Any, **traits: Any) -> Workload:
    plain = Workload(model, partial(synthetic.glyphs, generative.IMAGE), *counts)
    return replace(plain, objective=generative.own_objective, suits_jax=False, **traits)


def _gpt2(length: int, *counts: Any) -> Workload:
    draw = partial(synthetic.running_text, length, attention.GPT2.words)
    return replace(
        Workload(partial(attention.gpt2, length), draw, *counts),
        precision=_BFLOAT16,
        objective=attention.next_word_objective,
        learning_rate=3e-4,
        weight_decay=0.01,
    )


_MLP = _on_patterns(dense.mlp, (784,), 128, 200, 300)
_WIDE_MLP = _on_patterns(
    partial(dense.mlp, widths=(dense.WIDE,) * dense.WIDE_LAYERS), (dense.WIDE,), 768, 6, 200
)
_CNN = _on_patterns(convolutional.cnn, (28, 28, 1), 128, 50, 300)
_UNET = _on_patterns(convolutional.unet, (128, 128, 3), 32, 2, 50, labelled=2)
_AUGMENTED = _on_photos(
    convolutional.augmented, 160, 64, 1, 20, precision=_BFLOAT16, suits_xla=False
)

# Classifiers of one array, which tf-keras and a hand-written loop can train too.
PLAIN = {
    "tiny": _on_patterns(dense.tiny, (2,), 32, 1000, 500),
    "mlp": _MLP,
    "small-mlp": _on_patterns(partial(dense.mlp, widths=(200, 100)), (600,), 96, 300, 300),
    "wide-mlp": replace(_WIDE_MLP, learning_rate=2e-4),
    "cnn": _CNN,
    "unet": _UNET,
    "transformer": _on_tokens(partial(attention.classifier, attention.SMALL), 64, 0.03, 64, 8, 200),
    "resnet50": _on_patterns(convolutional.resnet50, (224, 224, 3), 64, 1, 30),
    "own-step": replace(_MLP, model=dense.mlp_with_own_step, suits_jax=False),
    "lookups": _on_tokens(dense.lookups, 16, 0.03, 128, 200, 300, suits_xla=False, suits_jax=False),
    "augmented": _AUGMENTED,
}

# Models as people write them. Each has a twin in `benchmarks.pytorch`.
REAL = {
    "gpt2-512": _gpt2(512, 16, 1, 30),
    "gpt2-2048": _gpt2(2048, 4, 1, 30),
    "bert": Workload(
        attention.bert,
        partial(synthetic.sentences, 128),
        batch_size=32,
        cpu_steps=2,
        gpu_steps=60,
        precision=_BFLOAT16,
        learning_rate=2e-5,
        weight_decay=0.01,
    ),
    # On a GPU, Keras calls cuDNN for a recurrent layer, and then turns XLA off.
    "bilstm": _on_tokens(recurrent.bilstm, 200, 0.2, 64, 4, 30, suits_xla=False),
    "varying-lengths": _on_varying_lengths(attention.MEDIUM, (40, 200), 32, 4, 40),
    "vae": _generative(generative.vae, 128, 10, 150),
    "large-lookups": Workload(
        dense.large_lookups,
        partial(synthetic.ratings, dense.TABLE_ROWS - 1),
        batch_size=2048,
        cpu_steps=4,
        gpu_steps=100,
        suits_xla=False,
        suits_jax=False,
    ),
    "augmented": _AUGMENTED,
    "unet-focal": replace(_UNET, objective=convolutional.focal_objective, gpu_steps=30),
    "cnn-callback": replace(_CNN, watches_steps=True, gpu_steps=200),
    "cnn-dataset": replace(_CNN, feed="dataset"),
}

# Models that show whether a gain carries over. Nothing in tfdist is to be tuned on them.
UNTUNED = {
    "vit": _on_photos(attention.vit, 96, 64, 2, 30, precision=_BFLOAT16, learning_rate=2e-4),
    "encoder-decoder": Workload(
        partial(attention.encoder_decoder, 64),
        partial(synthetic.translations, 64, attention.TRANSLATOR.words),
        batch_size=64,
        cpu_steps=2,
        gpu_steps=20,
        precision=_BFLOAT16,
        learning_rate=2e-4,
    ),
    "gan": _generative(generative.gan, 128, 10, 100, learning_rate=5e-5),
    "gru": _on_tokens(recurrent.gru, 100, 0.2, 64, 4, 50, suits_xla=False),
}

WORKLOADS = {
    **PLAIN,
    "small-varying": _on_varying_lengths(attention.TINY, (16, 64), 16, 25, 25),
    **REAL,
    **UNTUNED,
}
GROUPS = {"real": list(REAL), "untuned": list(UNTUNED)}
