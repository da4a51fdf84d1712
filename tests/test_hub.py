"""The extra `hub` installs versions that work together. `make test-oldest` has them."""

import random
import re

import keras
import numpy as np
import pytest

import tfdist
from tests.data.support import in_order, whole
from tests.support import (
    assert_close,
    assert_fits_like_keras,
    build_on,
    compiled,
    integers,
    mlp,
    normal,
    python,
)
from tfdist.data import from_arrays
from tfdist.testing import run_on_cluster

keras_hub = pytest.importorskip("keras_hub")
models = keras_hub.models

VOCABULARY = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]", "good", "bad", "film"]
TEXTS = ["good film", "bad film", "film good good", "bad", "good", "bad bad film", "film"]
LABELS = [1, 0, 1, 0, 1, 0, 1]
QUIET = {"epochs": 2, "shuffle": False, "verbose": 0}


def with_sgd(model):
    model.compile(keras.optimizers.SGD(0.1), jit_compile=False)
    return model


def bert():
    return models.BertBackbone(len(VOCABULARY), 1, 2, 8, 8, dropout=0, max_sequence_length=6)


def text_classifier(lora=False):
    tokenizer = models.BertTokenizer(vocabulary=VOCABULARY)
    preprocessor = models.BertTextClassifierPreprocessor(tokenizer, sequence_length=6)
    model = models.BertTextClassifier(bert(), 2, preprocessor, dropout=0)
    if lora:
        model.backbone.enable_lora(2)
    return with_sgd(model)


def masker():
    tokenizer = models.BertTokenizer(vocabulary=VOCABULARY)
    return models.BertMaskedLMPreprocessor(
        tokenizer, sequence_length=6, mask_selection_rate=0.5, mask_selection_length=3
    )


def masked_lm():
    return with_sgd(models.BertMaskedLM(bert(), masker()))


def image_classifier():
    converter = keras_hub.layers.ViTImageConverter(image_size=(8, 8), scale=1 / 255)
    backbone = models.ViTBackbone((8, 8, 3), 4, 1, 2, 8, 8)
    preprocessor = models.ViTImageClassifierPreprocessor(converter)
    return with_sgd(models.ViTImageClassifier(backbone, 2, preprocessor))


def test_the_gpt2_tokenizer_works():
    vocabulary = {"<|endoftext|>": 0, "a": 1, "b": 2, "ab": 3, "Ġ": 4}
    tokenizer = keras_hub.tokenizers.GPT2Tokenizer(vocabulary, merges=["a b"])
    assert list(map(int, tokenizer("ab a"))) == [3, 4, 1]


def test_a_model_of_its_layers_trains_as_in_keras():
    def build():
        embedding = keras_hub.layers.TokenAndPositionEmbedding(9, 5, 4)
        return compiled(embedding, keras_hub.layers.TransformerEncoder(8, 2), shape=(5,))

    assert_fits_like_keras(build, integers(9, 21, 5), normal(21, 5, 4))


def test_an_attached_task_trains_from_raw_text_as_in_keras():
    def script(model):
        history = model.fit(TEXTS, LABELS, batch_size=4, **QUIET).history
        step = model.train_on_batch(TEXTS, LABELS)
        scores = model.evaluate(TEXTS, LABELS, verbose=0)
        return history, step, scores, model.predict(TEXTS, verbose=0)

    expected = script(build_on(None, text_classifier))
    assert_close(script(model := tfdist.attach(build_on(3, text_classifier))), expected)
    batches = [outputs for outputs, _ in tfdist.predict_batches(model, TEXTS, 4)]
    assert_close(batches, np.split(expected[-1], [4]))


def trains_like_keras(strategy, build, x):
    """On arrays, which the task's own methods take, and on a pipeline, which they do not."""
    reference, y = build_on(None, build), np.array(LABELS)
    before = reference.get_weights()
    history = reference.fit(x, y, batch_size=4, validation_data=(x, y), **QUIET).history
    for data in ((x, y, 4), (from_arrays((x, y), 4),)):
        model = tfdist.attach(build_on(strategy, build))
        assert_close(model.fit(*data, validation_data=(x, y), **QUIET).history, history)
        assert_close(model.get_weights(), reference.get_weights())
    assert_close(model.evaluate(*data, verbose=0), reference.evaluate(x, y, verbose=0))
    expected = reference.predict(x, verbose=0)
    assert_close(model.predict(*data, verbose=0), expected)
    assert_close(np.concatenate([y for y, _ in tfdist.predict_batches(model, *data)]), expected)
    assert tfdist.explain(model, x, y, verbose=0).division.value == "divided"
    changed = [(a != b).any() for a, b in zip(before, model.get_weights(), strict=True)]
    return {weight.name for weight, moved in zip(model.weights, changed, strict=True) if moved}


def trains_with_lora(strategy=None):
    changed = trains_like_keras(
        strategy or tfdist.get_strategy(), lambda: text_classifier(lora=True), TEXTS
    )
    assert "lora_kernel_b" in changed and "embeddings" not in changed


def test_a_pipeline_that_is_preprocessed_already_is_told_the_fix():
    model = text_classifier()
    tokens = from_arrays(model.preprocessor(TEXTS), 4)
    with pytest.raises(Exception, match="set model\\.preprocessor = None"):
        tfdist.predict(model, tokens)


@pytest.mark.slow
def test_lora_trains_as_in_keras():
    trains_with_lora(3)


@pytest.mark.slow
@pytest.mark.processes
def test_lora_trains_as_in_keras_on_two_workers():
    run_on_cluster(trains_with_lora)


@pytest.mark.slow
def test_grain_s_datasets_train_as_in_keras():
    """Where Grain is installed, KerasHub hands its batches on as one of those."""
    grain = pytest.importorskip("grain")
    x, y = normal(21, 4), normal(21, 2, seed=1)
    batches = grain.MapDataset.source(list(zip(x, y, strict=True))).batch(8)
    reference = build_on(None, mlp)
    reference.fit(x, y, batch_size=8, **QUIET)
    for data, steps in (batches, None), (batches.to_iter_dataset(), None), (batches.repeat(), 3):
        tfdist.fit(model := build_on(2, mlp), data, steps_per_epoch=steps, **QUIET)
        assert_close(model.get_weights(), reference.get_weights())


@pytest.mark.slow
def test_a_task_trains_from_raw_images_as_in_keras():
    assert "kernel" in trains_like_keras(2, image_classifier, 128 + 40 * normal(7, 12, 10, 3))


@pytest.mark.slow
def test_masking_in_augment_follows_the_seed_alone():
    def masked(seed):
        texts, preprocessor = from_arrays(TEXTS * 4, 4, shuffle=False, seed=seed), masker()
        return texts.augment(lambda text, seed: preprocessor(text), in_evaluation=True)

    pipeline = masked(0)
    first = whole(pipeline)
    random.seed(1)
    assert_close(whole(masked(0)), first, 0)
    tokens = [x["token_ids"] for x, *_ in (first, whole(pipeline, 1), whole(masked(1)))]
    assert len({each.tobytes() for each in (*tokens, in_order(pipeline)[0]["token_ids"])}) == 4
    # Putting the targets back gives the plain tokens.
    x, y, weights = first
    rows, places = np.nonzero(weights)
    assert len(rows) and (x["token_ids"] == VOCABULARY.index("[MASK]")).any()
    x["token_ids"][rows, x["mask_positions"][rows, places]] = y[rows, places]
    assert_close(x["token_ids"], text_classifier().preprocessor(TEXTS * 4)["token_ids"], 0)


@pytest.mark.slow
def test_a_masked_language_model_resumes_from_raw_text(tmp_path):
    def train(replicas, epochs, folder):
        model, texts = build_on(replicas, masked_lm), from_arrays(TEXTS, 4, seed=0)
        callbacks = [tfdist.callbacks.Checkpoint(tmp_path / folder)]
        history = tfdist.fit(
            model, texts, validation_data=texts, epochs=epochs, verbose=0, callbacks=callbacks
        )
        return model.get_weights(), history.history["loss"], history.history["val_loss"]

    train(2, 1, "twice")
    assert_close(train(2, 3, "twice"), train(1, 3, "once"))


@pytest.mark.slow
@pytest.mark.processes
def test_the_recipe_fine_tunes_a_pretrained_model_on_a_csv_file(tmp_path):
    pytest.importorskip("huggingface_hub")
    words = {
        "praise": ["great", "lovely", "superb", "fine"],
        "blame": ["awful", "dull", "bad", "poor"],
    }
    things = ["film", "book", "meal", "song", "play", "trip", "game", "show", "hotel", "day"]
    lines = [f"a {w} {thing},{kind}" for kind in words for w in words[kind] for thing in things]
    (tmp_path / "t.csv").write_text("\n".join(["body,kind", *lines]))
    flags = f"--csv={tmp_path}/t.csv --text=body --label=kind --batch_size=8 --lora_rank=4"
    result = python("-m", "recipes.fine_tuning", *flags.split(), timeout=900)
    assert re.search(r"Held-out accuracy: 100.00% on 8 texts", result.stdout), result.stderr
