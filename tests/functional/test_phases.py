import torch

from maml.functional.profiling import naming_phases, phase


def test_a_phase_calls_the_profiler_only_when_asked_to():
    with torch.profiler.profile() as profiler:
        with naming_phases(), phase("wanted"):
            pass
        with phase("unwanted"):
            pass
    assert {"wanted", "unwanted"} & {event.name for event in profiler.events()} == {"wanted"}
