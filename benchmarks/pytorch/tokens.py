"""Twins of the models that read tokens or ids."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.workloads import dense, recurrent
from benchmarks.workloads.attention import BERT, DROPOUT, GPT2, Size
from benchmarks.workloads.synthetic import VOCABULARY, known_ids
from benchmarks.workloads.workload import CLASSES
from tfdist.common.extras import require

_GELU = "gelu_pytorch_tanh"  # KerasHub's approximation, as one kernel.


class Gpt2(nn.Module):
    """Transformers' GPT-2, with a row of logits for each token."""

    def __init__(self, length: int) -> None:
        super().__init__()
        transformers = require("transformers", "pytorch")
        config = transformers.GPT2Config(
            vocab_size=GPT2.words,
            n_positions=max(length, 1024),
            n_embd=GPT2.width,
            n_layer=GPT2.blocks,
            n_head=GPT2.heads,
            activation_function=_GELU,
            **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), DROPOUT),
            use_cache=False,
            attn_implementation=_sdpa_without_masks(transformers),
        )
        self.model = transformers.GPT2LMHeadModel(config)

    def forward(self, x: dict[str, Tensor]) -> Tensor:
        # No row is padded, and without a mask SDPA can use flash attention.
        return self.model(x["token_ids"]).logits.flatten(0, 1)


def _sdpa_without_masks(transformers: Any) -> str:
    """Registers SDPA under a name for which Transformers makes no causal mask.

    Under its usual name, making that mask waits for the device at each step, and compiled code
    passes it on in place of `is_causal`.
    """
    functions = transformers.AttentionInterface
    functions.register("unmasked", functions()["sdpa"])
    return "unmasked"


class Bert(nn.Module):
    """Transformers' BERT with a classifying head."""

    def __init__(self) -> None:
        super().__init__()
        transformers = require("transformers", "pytorch")
        config = transformers.BertConfig(
            vocab_size=BERT.words,
            hidden_size=BERT.width,
            num_hidden_layers=BERT.blocks,
            num_attention_heads=BERT.heads,
            intermediate_size=4 * BERT.width,
            hidden_act=_GELU,
            **dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), DROPOUT),
            num_labels=CLASSES,
            attn_implementation="sdpa",
        )
        self.model = transformers.BertForSequenceClassification(config)

    def forward(self, x: dict[str, Tensor]) -> Tensor:
        # Transformers takes a mask of four axes as it is. It would wait to inspect one of two.
        mask = x["padding_mask"].bool()[:, None, None]
        return self.model(x["token_ids"], mask, x["segment_ids"]).logits


class BiLstm(nn.Module):
    """Two bidirectional LSTMs, whose last states give the class."""

    def __init__(self) -> None:
        super().__init__()
        width = recurrent.WIDTH
        self.embedding = _embedding(VOCABULARY, width)
        self.lstm = nn.LSTM(width, width, num_layers=2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * width, CLASSES)

    def forward(self, tokens: Tensor) -> Tensor:
        _, (states, _) = self.lstm(self.embedding(tokens))
        return self.head(torch.cat([states[-2], states[-1]], 1))


class MaskedTransformer(nn.Module):
    """An encoder that ignores token 0, and classifies the mean of the others."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.embedding = _embedding(size.words, size.width)
        self.blocks = nn.ModuleList(_Block(size) for _ in range(size.blocks))
        self.head = nn.Linear(size.width, CLASSES)

    def forward(self, tokens: Tensor) -> Tensor:
        x, mask = self.embedding(tokens), tokens != 0
        for block in self.blocks:
            x = block(x, mask[:, None, None])
        return self.head((x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


class _Block(nn.Module):
    """An encoder block. Unlike PyTorch's own, it has dropout only where the Keras model has."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.heads, width = size.heads, size.width
        self.inward, self.outward = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mix = nn.Sequential(
            nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width, eps=1e-3) for _ in range(2))
        self.dropout = nn.Dropout(DROPOUT)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        parts = self.inward(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*parts.unbind(), attn_mask=mask)
        x = self.norms[0](x + self.dropout(self.outward(attended.transpose(1, 2).flatten(2))))
        return self.norms[1](x + self.dropout(self.mix(x)))


class LargeLookups(nn.Module):
    """Finds two ids' rows on the device, and classifies their embeddings.

    The gradients are dense, since Keras's Adam also moves the rows that a batch does not use.
    """

    def __init__(self) -> None:
        super().__init__()
        self.ids = nn.Buffer(torch.as_tensor(known_ids(dense.TABLE_ROWS - 1)))
        self.tables = nn.ModuleDict(
            {name: _embedding(dense.TABLE_ROWS, dense.TABLE_WIDTH) for name in ("user", "item")}
        )
        self.mlp = nn.Sequential()
        for inputs, width in itertools.pairwise((2 * dense.TABLE_WIDTH, *dense.MLP_WIDTHS)):
            self.mlp.extend([nn.Linear(inputs, width), nn.ReLU()])
        self.mlp.append(nn.Linear(dense.MLP_WIDTHS[-1], CLASSES))

    def forward(self, x: dict[str, Tensor]) -> Tensor:
        found = [table(self._rows(x[name])) for name, table in self.tables.items()]
        return self.mlp(torch.cat(found, 1))

    def _rows(self, ids: Tensor) -> Tensor:
        places = torch.searchsorted(self.ids, ids).clamp(max=len(self.ids) - 1)
        return torch.where(self.ids[places] == ids, places + 1, 0)


def _embedding(rows: int, width: int) -> nn.Module:
    weights = torch.empty(rows, width).uniform_(-0.05, 0.05)  # As Keras starts them.
    return nn.Embedding.from_pretrained(weights, freeze=False)
