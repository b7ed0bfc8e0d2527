"""Every CUDA strategy builds, for the oldest card and for Hopper, with no card present."""

from collections import Counter

import pytest
from helpers import A100, H100, ROOT, entries, request_for

pytestmark = pytest.mark.nvcc


def kind_of(request):
    """Configs of one kind take the same paths through a template."""
    config, statics = request.config, request.workload.statics
    whole = 0 in (config.get("block"), config.get("resident"), config.get("group"))
    reduces = "backward" in request.op.name and statics.get("training")
    if request.workload.varies:
        return request.template.kernel, whole, *request.workload.dynamic_sizes
    return request.template.kernel, whole, config.get("persistent"), config.get("short"), reduces


@pytest.mark.parametrize("card", [A100, H100], ids=lambda card: card.arch)
@pytest.mark.parametrize(
    "manifest", sorted((ROOT / "manifests" / "conformance").glob("*.yaml")), ids=lambda path: path.stem
)
def test_every_strategy_builds(manifest, card):
    from autotune.backends.building import Built, build

    chosen, rows = {}, entries(manifest)
    for entry in rows[:: 1 if card is A100 else -1]:  # from the other end, other ops are chosen
        generic = () if entry.workload.varies else entry.op.default_configs(entry.workload, card, generic=True)
        for config in (*entry.op.space(entry.workload, card), *generic):
            request = request_for(entry.op, entry.workload, config, card)
            chosen.setdefault(kind_of(request), request)
    templates = [
        each
        for entry in rows
        for each in entry.op.templates_for("cuda")
        if card is H100 or each.serves(entry.workload, card)
    ]
    assert {kind[0] for kind in chosen} == {each.kernel for each in templates}
    outcomes = [
        len(each.descriptors) if isinstance(each, Built) else each.error
        for each in build([request.program for request in chosen.values()])
    ]
    # One library holds all that are built with the same options.
    expected = Counter(repr((each.template.pass_configs, each.template.compile_flags)) for each in chosen.values())
    assert Counter(outcomes) == Counter(expected.values())
