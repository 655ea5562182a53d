"""The everyday tests of padding and of slices, run by pytest."""

import contextlib
import inspect
import sys

import chipless
import pytest

# They make no program, or only in another process.
_LEFT_OUT = (
    "test_for_cpu_a_script_plays_the_world_that_it_asks_for[1-True]",
    "test_for_cpu_the_command_says_which_variables_let_a_distributed_script_run",
    "test_libtpus_variables_follow_from_torchruns",
    "test_every_size_that_names_a_slice_has_a_grid",
)


def record(recorder):
    path = recorder.path_of(f"test_{recorder.job.suite}.py")
    # The tests of slices choose their own targets.
    for platform, target in [("tpu", None)] if recorder.job.suite == "slices" else [("cpu", None), ("tpu", "v5e-1")]:
        arguments = [str(path), "-qs", "-p", "no:cacheprovider", "-m", "not long and not libtpu", "--tb=short"]
        status = pytest.main(arguments, [_Plugin(recorder, platform, target)])
        if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED):
            sys.exit(status)


class _Plugin:
    def __init__(self, recorder, platform, target):
        self._recorder, self._platform, self._target = recorder, platform, target
        self._failure = ""

    def _name(self, item):
        return f"{self._platform}/{item.name.removeprefix('test_')}"

    def _wants(self, item):
        would_nest = self._target and "rehearse(" in inspect.getsource(item.function)
        return not item.name.startswith(_LEFT_OUT) and not would_nest and self._recorder.wants(self._name(item))

    def pytest_collection_modifyitems(self, items):
        items[:] = filter(self._wants, items)
        for item in items:
            item.add_marker("trusts_memos")  # The check takes time, and changes no program.

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        self._failure = ""
        self._recorder.begin()
        result = yield
        self._recorder.save(self._name(item), self._recorder.end(with_live=not self._target), self._failure)
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        with chipless.recording_for(self._target, run=True) if self._target else contextlib.nullcontext():
            return (yield)

    def pytest_runtest_logreport(self, report):
        if not report.passed:
            self._failure += f"{report.longreprtext}\n"
