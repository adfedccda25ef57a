import pytest

from maml import UserError
from maml.training.storage.run_folder import RunFolder


def test_a_folder_is_claimed_once(tmp_path):
    folder = RunFolder(tmp_path / "run")
    folder.claim("first")
    with pytest.raises(UserError, match="already holds a run"):
        folder.claim("second")
    assert folder.config.read_text() == "first\n"


def test_checkpoints_without_their_config_are_not_overwritten(tmp_path):
    folder = RunFolder(tmp_path)
    folder.best.parent.mkdir()
    folder.best.touch()
    with pytest.raises(UserError, match="already holds a run"):
        folder.claim("")


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"Cannot write to .*file"):
        RunFolder(tmp_path / "file" / "run").claim("")


def test_a_locked_folder_refuses_a_second_job_until_the_first_ends(tmp_path):
    with (
        RunFolder(tmp_path).locked(),
        pytest.raises(UserError, match="Another job is writing"),
        RunFolder(tmp_path).locked(),
    ):
        pass
    with RunFolder(tmp_path).locked():
        pass


def test_only_a_whole_result_of_the_right_length_counts_as_finished(tmp_path):
    folder = RunFolder(tmp_path)
    assert folder.read_result() == {}
    for damaged in (b"", b'{"step": 3', b"[3]", b"\x80"):
        folder.result.write_bytes(damaged)
        assert folder.read_result() == {}
    folder.result.write_text('{"step": 3}', encoding="utf-8-sig")
    assert (folder.finished_result(3), folder.finished_result(4)) == ({"step": 3}, None)
