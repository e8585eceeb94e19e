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


def test_pytorch_may_wait_late_and_destroy_an_external_stream(findings):
    assert findings("under_pytorch") == {"wrong": 0, "external": 1}
    control = findings("under_pytorch", settings="undeclared_use=false")
    assert control["wrong"] > 0 and control["external"] == 1


def test_cupy_may_wait_late(findings):
    assert findings("late_wait") == {"wrong": 0}
    assert findings("late_wait", settings="undeclared_use=false")["wrong"] > 0


@pytest.mark.parametrize(
    ("way", "settings"), [("trim", ""), ("sweep", "sweep_thread=on,sweep_interval=5ms")]
)
def test_memory_stays_mapped_for_an_undeclared_reader(findings, way, settings):
    found = findings("release", way, settings=settings)
    assert found == {"released": True, "early": False, "wrong": False}


@pytest.mark.parametrize(("settings", "times_out"), [("", False), ("patience=1min", True)])
def test_a_send_may_wait_for_work_that_is_not_queued_yet(findings, settings, times_out):
    assert findings("send", settings=settings) == {"wrong": False, "timed_out": times_out}


def test_a_host_that_runs_ahead_is_held_back(findings):
    held, free = findings("run_ahead"), findings("run_ahead", settings="cross_stream=grow")
    assert not held["wrong"] and not free["wrong"]
    assert held["batches"] < 3 and free["batches"] > 6


def test_cupys_external_streams_may_be_destroyed(findings):
    assert findings("destroyed_streams") == {"wrong": 0, "released": True}


@pytest.mark.parametrize("way", ["by_cupy", "by_the_runtime"])
def test_a_capture_without_a_scope_survives_another_threads_allocations(findings, way):
    assert findings("capture", way) == {"wrong": False, "shares_again": True}
