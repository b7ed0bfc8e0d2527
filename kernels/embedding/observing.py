"""A QAT layer's `FakeQuantize`, which observes the whole table only when its scales are asked for."""

from __future__ import annotations

from typing import Any

import torch
from torch.ao.quantization import FakeQuantize, MovingAveragePerChannelMinMaxObserver

from autotune.watching import is_traced, unwatched, version_of


class DeferringFakeQuantize(FakeQuantize):
    """PyTorch's module becomes one of these by a change of class. TorchScript cannot compile `super()`."""

    _unobserved: tuple[torch.Tensor, ...] = ()  # in a tuple, the table is not registered as a parameter

    def __getattr__(self, name: str) -> Any:
        """Whoever reads the scales gets them refreshed, and whoever takes a switch may change it through `.data`."""
        if name in ("observer_enabled", "fake_quant_enabled", "activation_post_process") and not is_traced():
            vars(self).pop("_settings", None)
        if (
            name in ("scale", "zero_point", "activation_post_process")
            and "_unobserved" in vars(self)
            and not is_traced()
        ):
            with unwatched():
                self.refresh()
        return super().__getattr__(name)

    def defer(self, weight: torch.Tensor) -> None:
        vars(self)["_unobserved"] = (weight,)
        if self._buffers["scale"].shape[0] != weight.shape[0]:  # type: ignore[union-attr]
            self.refresh()  # DDP needs buffers of one size on every rank, whichever of them saves a checkpoint

    def refresh(self) -> None:
        for weight in vars(self).pop("_unobserved", ()):
            observer: Any = self._modules["activation_post_process"]
            observer.min_val.resize_(0)  # an update from the old range would be rounded, and differ from the kernels'
            observer(weight.detach())
            for buffer, values in zip((self.scale, self.zero_point), observer.calculate_qparams(), strict=True):
                buffer.resize_(values.shape).copy_(values)

    def settings(self) -> tuple[bool, bool, float]:
        """Whether it observes, whether it quantizes, and its `eps`. Reading them waits for a card, so they are kept."""
        observer: Any = self._modules["activation_post_process"]
        buffers: Any = (
            self._buffers["observer_enabled"],
            self._buffers["fake_quant_enabled"],
            observer._buffers["eps"],
        )
        if buffers[0].is_cpu:
            return buffers[0].item() == 1, buffers[1].item() == 1, buffers[2].item()
        stamp = [(each.data_ptr(), object() if each.is_inference() else version_of(each)) for each in buffers]
        kept = vars(self).get("_settings")
        if kept is None or kept[0] != stamp:
            values = (bool(buffers[0] == 1), bool(buffers[1] == 1), float(buffers[2]))
            kept = vars(self)["_settings"] = (stamp, values, buffers)  # while they live, their addresses are not reused
        return kept[1]

    @torch.jit.export
    def enable_observer(self, enabled: bool = True) -> None:
        if not torch.jit.is_scripting():  # noqa: SIM102 - TorchScript skips this block only in this spelling
            if not enabled:
                self.refresh()
        self.observer_enabled[0] = int(enabled)

    @torch.jit.export
    def calculate_qparams(self):  # type: ignore[no-untyped-def]
        if not torch.jit.is_scripting():
            self.refresh()
        return self.activation_post_process.calculate_qparams()

    def _save_to_state_dict(self, *arguments: object) -> None:
        self.refresh()
        super()._save_to_state_dict(*arguments)

    def _load_from_state_dict(self, state_dict: dict[str, torch.Tensor], prefix: str, *arguments: object) -> None:
        if f"{prefix}scale" in state_dict:
            vars(self).pop("_unobserved", None)
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def _is_row_by_row(quantizer: Any) -> bool:
    """Whether a row's levels depend on that row alone, and nothing waits to see the whole table."""
    if type(quantizer) not in (FakeQuantize, DeferringFakeQuantize):
        return False
    observer = quantizer._modules["activation_post_process"]
    return (
        type(observer) is MovingAveragePerChannelMinMaxObserver
        and (observer.averaging_constant, observer.ch_axis, observer.quant_min) == (1, 0, 0)
        and observer.qscheme == torch.per_channel_affine_float_qparams
        and not (quantizer._forward_hooks or quantizer._forward_pre_hooks)
    )


def table_of(layer: Any) -> tuple[torch.Tensor, dict[str, Any]]:
    """The table that a QAT layer looks up, and how to quantize its rows; nothing if they are to be left as they are."""
    quantizer, weight = layer._modules["weight_fake_quant"], layer.weight
    plain = type(weight) is torch.nn.Parameter and weight.dtype == torch.float32 and layer.max_norm is None
    if not (plain and _is_row_by_row(quantizer)):
        if type(quantizer) is DeferringFakeQuantize:
            quantizer.refresh()
        return quantizer(weight), {}
    if type(quantizer) is FakeQuantize:
        quantizer.__class__ = DeferringFakeQuantize
    observes, quantizes, eps = quantizer.settings()
    options = {"quant_max": quantizer._modules["activation_post_process"].quant_max, "eps": eps}
    if observes:
        quantizer.defer(weight)
    else:
        quantizer.refresh()
        options.update(scale=quantizer._buffers["scale"], zero_point=quantizer._buffers["zero_point"])
    return weight, options if quantizes else {}
