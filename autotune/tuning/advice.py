"""What a user can do about a workload that has failed."""

from __future__ import annotations

from .results import Result

_BY_CAUSE = {
    "build": "Mend the template, or keep the configs that cannot be built out of its space with valid=.",
    "wrong": "Mend the kernel. If it takes only some values, give the op inputs=; if it rounds more, tolerance=.",
    "error": "Mend the kernel: it may read or write out of bounds. If it takes only some values, give the op inputs=.",
    "timeout": "Look for a loop or a barrier that never ends, or else raise --timeout or --build-timeout.",
    "memory": "Free memory or disk space, lower --jobs, or tune smaller sizes.",
    "machine": "Mend the compiler or the driver that the message blames, and tune again. No config was at fault.",
}
_BY_REASON = {
    "no config of its space is valid": "Loosen the template's valid=, or widen its space or the manifest's.",
    "the workload cannot be prepared": "Call the op's reference on such tensors. If it refuses random values, give "
    "the op inputs=.",
    "the workload is too large": _BY_CAUSE["memory"],
    "building a": "Install the compiler that the message names, and tune again.",
}


def advice_on(result: Result) -> str:
    for start, advice in _BY_REASON.items():
        if (result.reason or "").startswith(start):
            return advice
    if " declares " in (result.reason or ""):
        return "Give the kernel's parameters the workload's shapes and dtypes, or leave such calls out with covers=."
    if result.failures:
        return _BY_CAUSE.get(max(result.failures, key=result.failures.__getitem__), _BY_CAUSE["error"])
    return "Mend what the message names, and tune again. Finished trials are kept."
