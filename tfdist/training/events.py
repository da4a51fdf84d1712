"""Keras callbacks, and which of them need to see every step."""

from __future__ import annotations

from typing import Any

import keras

from tfdist.common.arguments import one_of
from tfdist.engine.analysis.facts import Mode
from tfdist.internals import keras_api

_STOCK = keras.callbacks
_WRITERS = (
    _STOCK.ModelCheckpoint,
    _STOCK.BackupAndRestore,
    _STOCK.CSVLogger,
    _STOCK.TensorBoard,
    _STOCK.ProgbarLogger,
    _STOCK.RemoteMonitor,
)


def callback_list(
    model: keras.Model,
    callbacks: Any,
    mode: Mode,
    verbose: Any,
    epochs: int,
    steps: int | None,
    is_chief: bool,
) -> keras.callbacks.CallbackList:
    """Callbacks that print or write run on the chief alone."""
    one_of("verbose", verbose, ("auto", 0, 1, 2))
    given = _listed(
        callbacks.callbacks if isinstance(callbacks, _STOCK.CallbackList) else callbacks
    )
    return _STOCK.CallbackList(
        [each for each in given if is_chief or not isinstance(each, _WRITERS)],
        add_history=mode == "train",
        add_progbar=verbose != 0 and is_chief,
        model=model,
        verbose=verbose if is_chief else 0,
        epochs=epochs,
        steps=steps,
    )


def _listed(callbacks: Any) -> list[keras.callbacks.Callback]:
    flat = [] if callbacks is None else keras.tree.flatten(callbacks)
    for callback in flat:
        if not isinstance(callback, _STOCK.Callback):
            raise TypeError(
                f"callbacks holds {callback!r}. Pass instances of keras.callbacks.Callback."
            )
    return list(flat)


def only_one(callbacks: keras.callbacks.CallbackList, kind: Any, name: str) -> Any:
    found = [callback for callback in callbacks.callbacks if isinstance(callback, kind)]
    if len(found) > 1:
        raise ValueError(f"callbacks holds {len(found)} {name} callbacks. Pass one.")
    return found[0] if found else None


def users_own(callbacks: Any) -> list[keras.callbacks.Callback]:
    """Those that run code of the user's, and so may do anything."""
    given = callbacks.callbacks if isinstance(callbacks, _STOCK.CallbackList) else callbacks
    return [
        each
        for each in _listed(given)
        if isinstance(each, _STOCK.LambdaCallback)
        or any(name.startswith("on_") for name in vars(each))
        or not type(each).__module__.startswith(("keras.", "tfdist."))
    ]


def may_steer(callbacks: Any) -> bool:
    """Whether any of these may change the data."""
    return bool(users_own(callbacks))


def may_assign(callbacks: keras.callbacks.CallbackList) -> bool:
    """Whether any of these may set weights while training goes on."""
    swaps = any(isinstance(each, _STOCK.SwapEMAWeights) for each in callbacks.callbacks)
    return swaps or may_steer(callbacks)


def needs_every_step(callback: keras.callbacks.Callback, mode: Mode) -> bool:
    hooks = [f"on_{mode}_batch_begin", f"on_{mode}_batch_end"]
    if mode == "train":
        hooks += ["on_batch_begin", "on_batch_end"]

    def inherits_hooks(base: type) -> bool:
        return isinstance(callback, base) and all(
            getattr(getattr(callback, hook), "__func__", None) is getattr(base, hook)
            for hook in hooks
        )

    # A class speaks for its own hooks, and not for those that a subclass adds.
    sparing = [c for c in type(callback).__mro__ if not vars(c).get("needs_every_step", True)]
    if any(map(inherits_hooks, (_STOCK.Callback, _STOCK.ProgbarLogger, *sparing))):
        return False
    if inherits_hooks(_STOCK.ModelCheckpoint) or inherits_hooks(_STOCK.BackupAndRestore):
        return bool(callback.save_freq != "epoch")
    if inherits_hooks(_STOCK.TensorBoard):
        return keras_api.watches_batches(callback)
    return True


def shows_progress(callback: keras.callbacks.Callback) -> bool:
    return isinstance(callback, _STOCK.ProgbarLogger) and callback.verbose == 1
