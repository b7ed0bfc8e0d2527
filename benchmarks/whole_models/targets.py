"""Each target beside its figure. The targets are for an H100 with 16 cores, and for any CPU in eager."""

import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

from plan import CNNS, LAYERS, MODES, OWN_OP
from results import Document, describe_machine, find, select


class Line(NamedTuple):
    what: str
    figure: float
    limit: float | None  # None where there is no target
    remark: str = ""
    is_floor: bool = False
    is_doubtful: bool = False

    @property
    def verdict(self) -> str:
        if self.limit is None:
            return ""
        is_met = self.figure >= self.limit if self.is_floor else self.figure <= self.limit
        return ("met" if is_met else "MISSED") + "?" * self.is_doubtful


def _line(what: str, result: dict[str, Any], figure: float, limit: float | None, remark: str = "") -> Line:
    doubts = ["it was timed before all was built"] * result.get("still_building", False)
    doubts += ["PyTorch declined to make some CUDA graphs"] * bool(result.get("graphs_skipped"))
    return Line(what, figure, limit, "; ".join(filter(None, [remark, *doubts])), is_doubtful=bool(doubts))


def _host(document: Document, device: str) -> Iterator[Line]:
    on_card = device == "cuda"
    for name in LAYERS:
        if "ratio" in (result := find(document, part="host", name=name, device=device)):
            remark = ", ".join(f"{rival} {time:.1f} us" for rival, time in result["us"]["both"].items())
            yield _line(f"host time over PyTorch's: {name}", result, result["ratio"], 0.85 if on_card else None, remark)
    if "us" in (result := find(document, part="host", name=OWN_OP, device=device)):
        times = result["us"]["forward"]
        yield _line(
            "host us: a user's own op", result, times["ours"], 8 if on_card else None, f"torch {times['torch']}"
        )


def _steps(document: Document, device: str, mode: str, tuned: bool) -> Iterator[Line]:
    way = mode + ", tuned" * tuned
    timed = {each["name"]: each for each in select(document, part=mode, device=device, tuned=tuned) if "ratio" in each}
    for name, result in timed.items():
        times, (low, high) = result["wall_ms"], result["quartiles"]
        remark = f"{times['patched']:.1f} and {times['unpatched']:.1f} ms, quartiles {low:.3f} to {high:.3f}"
        remark += f", served by {result['served_by']}" * bool(result["served_by"])
        yield _line(
            f"{way}, time over unpatched: {name}", result, result["ratio"], 1.02 if device == "cuda" else 1.05, remark
        )
    if all(name in timed for name in CNNS):
        floor = {("eager", False): 1.15, ("graphs", True): 1.08}.get((mode, tuned)) if device == "cuda" else None
        mean = statistics.geometric_mean(1 / timed[name]["ratio"] for name in CNNS)
        is_doubtful = any(_line("", timed[name], 0, None).is_doubtful for name in CNNS)
        yield Line(f"{way}, speed-up of the four CNNs", mean, floor, "geometric mean", True, is_doubtful)
    for name, result in timed.items():
        if peaks := result.get("peak_mb"):
            remark = f"{peaks['patched']:,.0f} and {peaks['unpatched']:,.0f} MB"
            yield _line(
                f"{way}, peak memory over unpatched: {name}",
                result,
                peaks["patched"] / peaks["unpatched"],
                1.02,
                remark,
            )
            if "liger" in peaks:
                yield _line(f"{way}, time over Liger-Kernel's: {name}", result, result["over_liger"], 1.0)
                yield _line(
                    f"{way}, memory over Liger-Kernel's: {name}", result, peaks["patched"] / peaks["liger"], 1.0
                )
        if times := result.get("kernel_ms"):
            limit = 0.9 if (mode, name) == ("eager", "vit_base_patch16_224") else None
            ratio = times["patched"] / times["unpatched"]
            yield _line(f"{way}, kernels' time over unpatched: {name}", result, ratio, limit)


def _others(document: Document, device: str) -> Iterator[Line]:
    on_card = device == "cuda"
    for result in select(document, part="cold", device=device):
        if "delay_s" in result:
            remark = f"importing and patching took {result['of_which_patch_s']} s"
            yield _line(
                f"first step's delay, s: {result['name']}", result, result["delay_s"], 5 if on_card else None, remark
            )
        if "serving_s" in result:
            what, remark = f"until all kernels serve, s: {result['name']}", f"served by {result['served_by']}"
            remark += f"; wait(), with the native call path, returned at {result['wait_s']} s"
            yield _line(what, result, result["serving_s"], 60 if on_card else None, remark)
    for result in select(document, part="losses", device=device):
        if "patched" in result:
            what = f"losses' mean distance from unpatched: {result['name']}"
            remark = "the target is that of another layout"
            remark += f"; from a float32 run: {result['from_float32']}" if "from_float32" in result else ""
            yield _line(what, result, result["patched"], result["layouts"], remark)


def lines(document: Document, device: str) -> list[Line]:
    steps = (line for mode in MODES for tuned in (False, True) for line in _steps(document, device, mode, tuned))
    return [*_host(document, device), *steps, *_others(document, device)]


def report(document: Document) -> str:
    text = [describe_machine(document)]
    for device in ("cuda", "cpu"):
        if found := lines(document, device):
            width = max(len(line.what) for line in found)
            text += ["", f"{'on ' + device:{width}}  {'figure':>9}  {'target':12}"]
            for line in found:
                target = "" if line.limit is None else f"{'>=' if line.is_floor else '<='} {line.limit:.3g}"
                text.append(
                    f"{line.what:{width}}  {line.figure:9.4g}  {target:12} {line.verdict:8}{line.remark}".rstrip()
                )
    for result in select(document, part="tune"):
        if "trials" in result:
            text += ["", f"tuning took {result['seconds']} s and {result['trials']} trials: {result['workloads']}"]
    for result in select(document):
        if "failure" in result:
            name = " ".join(filter(None, [result["part"], result["name"], "tuned" * result["tuned"]]))
            text.append(f"FAILED {name} on {result['device']}: {result['failure']}")
    return "\n".join(text)
