"""The models, their data, and a training step. They have random weights, so nothing is downloaded."""

import copy
import itertools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from plan import MODELS, Setup, split_name
from torch import Tensor, nn

Batch = dict[str, Tensor]
_BATCHES = 4
_LLAMA = {"num_hidden_layers": 4, "hidden_size": 2048, "intermediate_size": 5632, "vocab_size": 32000}
_LLAMA |= {"num_attention_heads": 16, "num_key_value_heads": 4}
_TINY_LLAMA = {**_LLAMA, "num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 128, "vocab_size": 256}


@dataclass
class Subject:
    model: nn.Module
    batches: list[Batch]
    loss: Callable[[Callable[..., Any], Batch], Tensor]
    device: str
    autocast: torch.dtype | None
    scope: Callable[[], AbstractContextManager[Any]] = nullcontext  # of each forward pass

    def twin(self) -> "Subject":
        return replace(self, model=copy.deepcopy(self.model))

    def patched(self, setup: Setup) -> "Subject":
        """In place."""
        import autotune

        autotune.patch(self.model, fuse=not setup.no_fuse, only=getattr(nn, setup.only or "Module"), verbose=False)
        return self

    def with_liger(self) -> "Subject":
        """In place. Liger-Kernel also replaces globals, which the other models of this process must not see."""
        from liger_kernel.transformers import apply_liger_kernel_to_llama
        from transformers.models.llama import modeling_llama

        own = dict(vars(modeling_llama))
        apply_liger_kernel_to_llama(model=self.model)
        replaced = {name: each for name, each in vars(modeling_llama).items() if each is not own.get(name)}
        vars(modeling_llama).update(own)
        return replace(self, scope=partial(mock.patch.multiple, modeling_llama, **replaced))

    def in_layout(self, layout: torch.memory_format) -> "Subject":
        self.model.to(memory_format=layout)
        lay = lambda value: value.contiguous(memory_format=layout) if value.ndim == 4 else value  # noqa: E731
        return replace(self, batches=[{name: lay(value) for name, value in each.items()} for each in self.batches])

    def in_float32(self) -> "Subject":
        return replace(self, model=copy.deepcopy(self.model).float(), autocast=None)

    def in_other_layout(self, setup: Setup) -> "Subject":
        """The same sums in another order: images change their layout, and linear layers store theirs by columns."""
        twin = self.twin().in_layout(torch.channels_last if setup.nchw else torch.contiguous_format)
        for layer in twin.model.modules():
            if isinstance(layer, nn.Linear):
                layer.weight.data = layer.weight.data.t().contiguous().t()
        return twin


class Trainer:
    def __init__(self, subject: Subject, mode: str = "eager") -> None:
        self.subject, self._has_graphs = subject, mode == "graphs"
        options = {"dynamic": False, "mode": "reduce-overhead" if self._has_graphs else None}
        self._forward = subject.model if mode == "eager" else torch.compile(subject.model, **options)
        self._optimizer = torch.optim.SGD(subject.model.parameters(), lr=0.01, momentum=0.9)
        self._batches = itertools.cycle(subject.batches)

    def step(self) -> Tensor:
        """It leaves no gradient behind, so that the next to take a turn has the memory."""
        subject = self.subject
        if self._has_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        with subject.scope(), torch.autocast(subject.device, subject.autocast, enabled=subject.autocast is not None):
            loss = subject.loss(self._forward, next(self._batches))
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()

    def resident_bytes(self) -> int:
        states = (value for state in self._optimizer.state.values() for value in state.values())
        tensors = [*self.subject.model.parameters(), *self.subject.model.buffers(), *states]
        return sum(each.nbytes for each in tensors if isinstance(each, Tensor))


def make(name: str, device: str, setup: Setup) -> Subject:
    model, batch = split_name(name)
    torch.manual_seed(0)
    autocast = torch.bfloat16 if device == "cuda" else None if setup.cpu_dtype == "float32" else setup.cpu_dtype
    is_timm = model != "llama" and not model.startswith("transformers:")
    subject = (_of_timm if is_timm else _of_transformers)(model, batch, device, setup)
    if not (model == "llama" and device == "cuda"):  # which is in bfloat16 itself
        subject.autocast = getattr(torch, autocast) if isinstance(autocast, str) else autocast
    subject.model.train()
    return subject.in_layout(torch.contiguous_format if setup.nchw else torch.channels_last)


def _images(name: str, batch: int | None, shape: tuple[int, ...], classes: int, device: str, tiny: bool) -> list[Batch]:
    size = batch or (2 if tiny else 4 if device == "cpu" else MODELS[name].batch if name in MODELS else 32)
    return [
        {
            "pixel_values": torch.randn(size, *shape, device=device),
            "labels": torch.randint(classes, (size,), device=device),
        }
        for _ in range(_BATCHES)
    ]


def _of_timm(name: str, batch: int | None, device: str, setup: Setup) -> Subject:
    import timm

    def loss(forward: Callable[..., Any], batch: Batch) -> Tensor:
        return nn.functional.cross_entropy(forward(batch["pixel_values"]), batch["labels"])

    if not timm.is_model(name):
        raise ValueError(f"timm has no model {name!r}; one of transformers' is named transformers:TYPE")
    is_fixed = timm.models.get_pretrained_cfg_value(name, "fixed_input_size")
    model = timm.create_model(name, **({"img_size": 64} if setup.tiny and is_fixed else {})).to(device)
    shape = (3, 64, 64) if setup.tiny else tuple(model.pretrained_cfg["input_size"]) if is_fixed else (3, 224, 224)
    return Subject(model, _images(name, batch, shape, model.num_classes or 2, device, setup.tiny), loss, device, None)


def _of_transformers(name: str, batch: int | None, device: str, setup: Setup) -> Subject:
    import transformers

    config = _config(name, setup.tiny)
    heads = {
        transformers.AutoModelForImageClassification: transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
        transformers.AutoModelForSeq2SeqLM: transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
        transformers.AutoModelForMaskedLM: transformers.MODEL_FOR_MASKED_LM_MAPPING,
        transformers.AutoModelForCausalLM: transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    }
    if (head := next((head for head, known in heads.items() if type(config) in known), None)) is None:
        raise ValueError(f"{name} is neither a classifier of images nor a language model")
    with torch.device(device):
        model = head.from_config(config).to(torch.bfloat16 if (name, device) == ("llama", "cuda") else torch.float32)
    if head is transformers.AutoModelForImageClassification:
        side = getattr(config, "image_size", 224)
        shape = (getattr(config, "num_channels", 3), *([side] * 2 if isinstance(side, int) else side))
        batches = _images(name, batch, shape, config.num_labels, device, setup.tiny)
    else:
        length = 16 if setup.tiny else 128 if device == "cpu" else 2048 if name == "llama" else 512
        shape = (
            batch or (1 if device == "cpu" else 4),
            min(length, getattr(config, "max_position_embeddings", length)),
        )
        words = [torch.randint(config.get_text_config().vocab_size, shape, device=device) for _ in range(_BATCHES)]
        batches = [{"input_ids": each, "labels": each} for each in words]
    return Subject(model, batches, lambda forward, batch: forward(**batch).loss, device, None)


def _config(name: str, tiny: bool) -> Any:
    """`transformers:` is followed by a type, such as gpt2, or by a folder with a config.json."""
    from transformers import AutoConfig

    kind = name.removeprefix("transformers:")
    if os.path.isdir(kind) and kind != name:
        config = AutoConfig.from_pretrained(kind)
    elif name == "llama":
        config = AutoConfig.for_model("llama", **(_TINY_LLAMA if tiny else _LLAMA))
    else:
        config = AutoConfig.for_model(kind)
        width = getattr(config, "hidden_size", 0)
        if hasattr(config, "num_hidden_layers") and (tiny or width >= 2048):  # many types default to billions
            config = AutoConfig.for_model(kind, num_hidden_layers=1 if tiny else 4)
    config.use_cache = False
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = 0
    return config
