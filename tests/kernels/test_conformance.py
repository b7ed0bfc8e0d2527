"""Every op, on the awkward sizes in manifests/conformance: no valid config may fail the tuner's check."""

import importlib
import random
from dataclasses import replace

import pytest
from conformance import check_all, check_requests
from helpers import ROOT, SUPPORT, entries, logged_trials, request_for, tune

import autotune
from autotune.core.device import choose
from autotune.definition import registry

MANIFESTS = sorted((ROOT / "manifests" / "conformance").glob("*.yaml"))
CALLS = {each.stem: importlib.import_module(f"calls.{each.stem}") for each in SUPPORT.glob("calls/[!_]*.py")}


@pytest.mark.quick
def test_every_built_in_op_has_conformance_rows():
    built_in = {op.name for op in registry.all_ops() if op.reference.__module__.startswith(registry.BUILT_IN)}
    assert built_in == {entry.op.name for manifest in MANIFESTS for entry in entries(manifest)}


@pytest.mark.quick
@pytest.mark.parametrize("manifest", [each for each in MANIFESTS if each.stem in CALLS], ids=lambda path: path.stem)
def test_drawn_calls_give_pytorchs_results_and_gradients(manifest, device):
    calls = CALLS[manifest.stem].draw(random.Random(0), device)
    assert check_all(calls, device) >= {entry.op.name for entry in entries(manifest) if entry.op.templates_for(device)}


@pytest.mark.parametrize("manifest", MANIFESTS, ids=lambda path: path.stem)
def test_sampled_configs_of_every_strategy_pass(manifest, device, cache):
    trials = 6 if device == "cuda" else 4
    results = tune(manifest, device=device, threads=2, trials=trials, warm_start=False, early_stop=False)
    logged = logged_trials(cache)
    assert [trial for trial in logged if trial["status"] != "ok"] == []
    for entry, result in zip(entries(manifest), results, strict=True):
        assert result.status == ("tuned" if device in entry.devices else "skipped"), result
    choices = [entry.op.templates_for(device) for entry in entries(manifest)]
    strategies = {each.name for templates in choices if len(templates) > 1 for each in templates if not each.generic}
    assert {trial["config"].get("strategy") for trial in logged} - {None} == strategies


def resized(entry, rng):
    """The entry's workload with other sizes. Dimensions that were equal stay equal."""
    sizes = {size for spec in entry.workload.present.values() for size in spec.shape}
    sizes = {size: rng.choice([1, 8]) * rng.randint(1, size // 2 + 2) for size in sorted(sizes)}
    values = entry.op.facts(entry.workload)
    for name, spec in entry.workload.present.items():
        changed = replace(spec, shape=[sizes[size] for size in spec.shape], strides=None)
        if spec.strides == (1, spec.shape[0] if spec.ndim else 0) and entry.workload.varies:  # a transposed matrix
            changed = replace(changed, strides=(1, changed.shape[0]))
        values[name] = changed.channels_last() if spec.strides and spec.ndim > 2 else changed
    if "shape" in values and entry.workload.varies:
        values["shape"] = values["input"].shape[1:]
    return entry.op.workload(values)


def random_requests(manifest, device, rng):
    """Without end. Strategies are drawn evenly, however many configs each has."""
    rows = [entry for entry in entries(manifest) if device.kind in entry.devices]
    resize = getattr(CALLS.get(manifest.stem), "resized", resized)
    while True:
        entry = rng.choice(rows)
        try:
            workload = resize(entry, rng)
        except autotune.ArgumentError:
            continue
        workload = (entry.workload.varies and entry.op.varied(workload)) or workload
        generic = [] if workload.varies else list(entry.op.default_configs(workload, device, generic=True))
        branches = [configs for configs in (*map(list, entry.op.space(workload, device).branches), generic) if configs]
        if branches and max(spec.numel for spec in workload.present.values()) < 2**23:
            yield request_for(entry.op, workload, rng.choice(rng.choice(branches)), device)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("manifest", MANIFESTS, ids=lambda path: path.stem)
def test_any_valid_config_is_right_on_any_shape(manifest, seed, device, cache):
    """`nearest` and generic kernels run configs that were never checked on the shape that they serve."""
    drawn = random_requests(manifest, choose(device), random.Random(seed))
    check_requests([next(drawn) for _ in range(16 if device == "cuda" else 4)], cache)
