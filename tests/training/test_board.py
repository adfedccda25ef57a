"""The HParams tab, as TensorBoard's own server fills it."""

from contextlib import closing

import pytest
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams import api_pb2, backend_context, get_experiment, list_session_groups

from maml.training.storage.board import Board


def table(path, configs):
    """The tab's columns, and its rows by run, under the filters that the page starts with."""
    for number, config in enumerate(configs):
        (path / str(number)).mkdir()
        with closing(Board(path / str(number))) as board:
            board.hyperparameters(config, 1)
            board.scalars("test", {f"measure_{number}": 1.0}, 1)
    runs = EventMultiplexer().AddRunsFromDirectory(str(path)).Reload()
    server = backend_context.Context(TBContext(data_provider=MultiplexerDataProvider(runs, str(path))))
    asker = (RequestContext(), server, "")
    columns = get_experiment.Handler(*asker, api_pb2.GetExperimentRequest()).run()
    request = api_pb2.ListSessionGroupsRequest(allowed_statuses=[api_pb2.STATUS_SUCCESS], slice_size=100)
    for key in columns.hparam_infos:
        column = request.col_params.add(hparam=key.name)
        if key.HasField("domain_discrete"):
            column.filter_discrete.CopyFrom(key.domain_discrete)
        elif key.type == api_pb2.DATA_TYPE_FLOAT64:
            column.filter_interval.min_value, column.filter_interval.max_value = -1e300, 1e300
    rows = list_session_groups.Handler(*asker, request).run().session_groups
    return columns, [
        {key: getattr(value, value.WhichOneof("kind")) for key, value in row.hparams.items()} for row in rows
    ]


def test_columns_come_from_every_run_and_swept_keys_lead(tmp_path):
    columns, _ = table(tmp_path, [{"a": 1, "b": 1, "seed": 0}, {"a": 1, "c": 1, "seed": 1}])
    assert [key.name for key in columns.hparam_infos] == ["seed", "a", "b", "c"]
    assert [metric.name.tag for metric in columns.metric_infos] == ["test/measure_0", "test/measure_1"]


@pytest.mark.parametrize(
    ("key", "values", "cells"),
    [
        ("optimizer.clip_norm", [0.5, None], [0.5, None]),
        ("optimizer.clip_norm", [None, 0.5], [None, 0.5]),
        ("algorithm.first_order", [True, False], ["true", "false"]),
        ("trainer.memory_budget", [1000, "8GB", None], ["1000", "8GB", None]),
        ("data.root", ["/a b", "/josé", 'C:\\"x"', None], ["/a b", "/jos%C3%A9", "C:%5C%22x%22", None]),
        ("model.sizes", [[1, 2], []], ["[1, 2]", "[]"]),
    ],
)
def test_every_job_of_a_sweep_has_its_row(tmp_path, key, values, cells):
    _, rows = table(tmp_path, [{"seed": 0, key: value} for value in values])
    assert [row.get(key) for row in rows] == cells
