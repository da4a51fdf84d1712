"""Trains a workload's PyTorch twin, eagerly or compiled."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.pytorch import distributed, images, tokens
from benchmarks.pytorch.task import Classifying, focal_loss
from benchmarks.trial import Trial
from benchmarks.workloads import WORKLOADS, attention, dense
from benchmarks.workloads.workload import CLASSES

TWINS: dict[str, Callable[[], nn.Module]] = {
    "gpt2-512": lambda: Classifying(tokens.Gpt2(512)),
    "gpt2-2048": lambda: Classifying(tokens.Gpt2(2048)),
    "bert": lambda: Classifying(tokens.Bert()),
    "bilstm": lambda: Classifying(tokens.BiLstm()),
    "varying-lengths": lambda: Classifying(tokens.MaskedTransformer(attention.MEDIUM)),
    "vae": images.Vae,
    "large-lookups": lambda: Classifying(tokens.LargeLookups()),
    "augmented": lambda: Classifying(images.augmented()),
    "unet-focal": lambda: Classifying(images.Unet(), focal_loss),
    "cnn-callback": lambda: Classifying(images.cnn()),
    "cnn-dataset": lambda: Classifying(images.cnn()),
    "wide-mlp": lambda: Classifying(_wide_mlp()),
}


class TorchContender:
    """A `Contender` for PyTorch. It waits for the device only where a loss has to be read."""

    def __init__(self, trial: Trial) -> None:
        self.on_gpu = bool(torch.cuda.is_available())
        self._device = "cuda" if self.on_gpu else "cpu"
        self._workload = workload = WORKLOADS[trial.workload]
        self._in_bfloat16 = trial.precision == "mixed_bfloat16"
        self._compiles = trial.contender == "torch-compile"
        torch.manual_seed(0)
        torch.set_float32_matmul_precision("high")  # TF32, which TensorFlow uses by default.
        torch.backends.cudnn.benchmark = True

        self.steps = trial.steps or workload.steps(self.on_gpu)
        self._data = _mapped(torch.from_numpy, workload.data(self.steps))
        model = TWINS[trial.workload]().to(self._device, memory_format=torch.channels_last).train()
        self._rank, self._workers = 0, 1
        if trial.link:
            model = distributed.across_hosts(model, trial.bucket_megabytes)
            self._rank, self._workers = distributed.place()
        self._model = torch.compile(model, **trial.compile_options) if self._compiles else model
        self._optimizer = torch.optim.AdamW(  # With no decay it is Adam.
            model.parameters(),
            workload.learning_rate,
            eps=1e-7,
            weight_decay=workload.weight_decay,
            fused=True,
        )

    def fit(self, epochs: int, end_epoch: Callable[[Any], None]) -> None:
        if self._workload.feed == "arrays":  # tfdist also copies them to the device only once.
            self._data = _mapped(lambda array: array.to(self._device), self._data)
        for _ in range(epochs):
            totals: Any = 0
            for x, y in self._batches():
                totals = totals + self._step(x, y)
                if self._workload.watches_steps:
                    totals.tolist()
            end_epoch(totals.tolist()[0] / self.steps)

    def call(self, task: str) -> None:
        raise NotImplementedError(f"The PyTorch peers only fit, and cannot {task}.")

    def updates(self) -> int:
        return min(int(state["step"]) for state in self._optimizer.state.values())

    def peak_bytes(self) -> int:
        return int(torch.cuda.max_memory_allocated())

    def release_memory(self) -> None:
        torch.cuda.empty_cache()

    def _step(self, x: Any, y: Tensor | None) -> Tensor:
        if self._compiles:
            torch.compiler.cudagraph_mark_step_begin()
            if self._workload.feed == "batches":
                torch._dynamo.maybe_mark_dynamic(x, 1)
        with torch.autocast(self._device, torch.bfloat16, enabled=self._in_bfloat16):
            figures = self._model(x, y)
        logged = torch.stack([each.detach() for each in figures])
        figures[0].backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return logged

    def _batches(self) -> Iterator[Any]:
        """Yields an epoch's batches on the device, in a new order."""
        feed, size = self._workload.feed, self._workload.batch_size
        if feed == "batches":
            batches = (self._data[step] for step in torch.randperm(self.steps).tolist())
        else:
            order = torch.randperm(
                self.steps * size, device=self._device if feed == "arrays" else "cpu"
            )
            shares = (rows.chunk(self._workers)[self._rank] for rows in order.split(size))
            batches = (_rows_of(self._data, rows) for rows in shares)
        for batch in batches:
            yield _mapped(self._sent, batch) if self.on_gpu and feed != "arrays" else batch

    def _sent(self, array: Tensor) -> Tensor:
        return array.pin_memory().to(self._device, non_blocking=True)


def _wide_mlp() -> nn.Module:
    hidden = (
        nn.Sequential(nn.Linear(dense.WIDE, dense.WIDE), nn.ReLU())
        for _ in range(dense.WIDE_LAYERS)
    )
    return nn.Sequential(*hidden, nn.Linear(dense.WIDE, CLASSES))


def _rows_of(data: Any, rows: Tensor) -> Any:
    return _mapped(lambda array: array.index_select(0, rows), data)


def _mapped(function: Callable[[Any], Tensor], data: Any) -> Any:
    """Applies `function` to each array in nested lists, tuples and dicts."""
    if isinstance(data, np.ndarray | Tensor):
        return function(data)
    if isinstance(data, dict):
        return {key: _mapped(function, value) for key, value in data.items()}
    return None if data is None else [_mapped(function, each) for each in data]
