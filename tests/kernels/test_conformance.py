"""Every op, on the awkward sizes in manifests/conformance: no valid config may fail the tuner's check."""

import pytest
from helpers import ROOT, entries, logged_trials, tune

from autotune.definition import registry

MANIFESTS = sorted((ROOT / "manifests" / "conformance").glob("*.yaml"))


def test_every_built_in_op_has_conformance_rows():
    built_in = {op.name for op in registry.all_ops() if op.reference.__module__.startswith(registry.BUILT_IN)}
    assert built_in == {entry.op.name for manifest in MANIFESTS for entry in entries(manifest)}


@pytest.mark.parametrize("manifest", MANIFESTS, ids=lambda path: path.stem)
def test_sampled_configs_of_every_strategy_pass(manifest, device, cache):
    trials = 10 if device == "cuda" else 6
    results = tune(manifest, device=device, threads=2, trials=trials, warm_start=False, early_stop=False)
    logged = logged_trials(cache)
    assert [trial for trial in logged if trial["status"] != "ok"] == []
    for entry, result in zip(entries(manifest), results, strict=True):
        assert result.status == ("tuned" if device in entry.devices else "skipped"), result
    strategies = {template.name for entry in entries(manifest) for template in entry.op.templates_for(device)}
    assert {trial["config"]["strategy"] for trial in logged} == strategies
