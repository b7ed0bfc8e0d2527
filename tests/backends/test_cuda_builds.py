"""Every CUDA strategy builds, for the oldest card and for Hopper, with no card present."""

import pytest
from helpers import A100, H100, ROOT, entries, request_for

from autotune.definition import registry

pytestmark = pytest.mark.nvcc


def kind_of(op, workload, config):
    whole = 0 in (config.get("block"), config.get("resident"), config.get("group"))
    return config["strategy"], whole, config.get("persistent"), "backward" in op.name and workload.statics["training"]


@pytest.mark.parametrize("card", [A100, H100], ids=lambda card: card.arch)
def test_every_strategy_builds(card):
    from autotune.backends.building import Built, build

    chosen = {}
    for manifest in sorted((ROOT / "manifests" / "conformance").glob("*.yaml")):
        for entry in entries(manifest)[:: 1 if card is A100 else -1]:  # from the other end, other ops are chosen
            generic = entry.op.default_configs(entry.workload, card, generic=True)
            for config in (*entry.op.space(entry.workload, card), *generic):
                chosen.setdefault(
                    kind_of(entry.op, entry.workload, config), request_for(entry.op, entry.workload, config, card)
                )
    built_in = [op for op in registry.all_ops() if op.reference.__module__.startswith(registry.BUILT_IN)]
    assert {kind[0] for kind in chosen} == {template.name for op in built_in for template in op.templates_for("cuda")}
    outcomes = [each if not isinstance(each, Built) else len(each.descriptors) for each in build(list(chosen.values()))]
    assert outcomes == [len(chosen)]  # one library holds them all
