"""Programs on several streams, each in a fresh process. They need a driver for CUDA 12.5."""

import json
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu
SOURCE = Path(__file__).with_name("stream_programs.py").read_text()


@pytest.fixture
def findings(python):
    def run(*arguments, settings=""):
        return json.loads(python(SOURCE, *arguments, PAGEPOOL_CONF=settings).stdout)

    return run


def test_pytorch_may_wait_late_and_destroy_an_external_stream(python):
    result = python(SOURCE, "under_pytorch", "forgotten")
    assert json.loads(result.stdout) == {"wrong": 0, "external": 1}
    assert "external stream" not in result.stderr


def test_without_undeclared_use_pytorch_goes_wrong_and_warns(python):
    result = python(SOURCE, "under_pytorch", "retired", PAGEPOOL_CONF="undeclared_use=false")
    found = json.loads(result.stdout)
    assert found["wrong"] > 0 and found["external"] == 1
    assert "external stream" in result.stderr


def test_cupy_may_wait_late(findings):
    assert findings("late_wait") == {"wrong": 0}
    assert findings("late_wait", settings="undeclared_use=false")["wrong"] > 0


@pytest.mark.parametrize(
    ("way", "settings"), [("trim", ""), ("sweep", "sweep_thread=on,sweep_interval=5ms")]
)
def test_memory_stays_mapped_for_an_undeclared_reader(findings, way, settings):
    found = findings("release", way, settings=settings)
    assert found == {"released": True, "early": False, "wrong": False}


@pytest.mark.parametrize(("settings", "times_out"), [("", False), ("cross_stream=wait", True)])
def test_a_send_may_wait_for_work_that_is_not_queued_yet(findings, settings, times_out):
    assert findings("send", settings=settings) == {"wrong": False, "timed_out": times_out}


def test_a_host_that_runs_ahead_is_held_back(findings):
    held, free = findings("run_ahead"), findings("run_ahead", settings="cross_stream=grow")
    assert not held["wrong"] and not free["wrong"]
    assert held["batches"] < 3 and free["batches"] > 6


def test_cupys_external_streams_may_be_destroyed(findings):
    assert findings("destroyed_streams") == {"wrong": 0, "released": True}


def test_a_capture_without_a_scope_survives_another_threads_allocations(findings):
    assert findings("capture", "announced") == {"wrong": False, "shares_again": True}


def test_a_capture_behind_cupys_back_does_not(findings):
    assert findings("capture", "hidden") == {"survived": False}
