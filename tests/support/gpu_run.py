"""The pytest plug-in behind `make test-gpu`, which is `pytest -m gpu`.

That run imports only the files that have GPU tests, fails if there is no GPU, and ends with a summary.
"""

import collections
import re
import tempfile
from pathlib import Path

import pytest

FAKE_DRIVER = pytest.StashKey()
_MACHINE = pytest.StashKey()
_HAS_GPU_TESTS = re.compile(r"\b(DEVICES|PLACES|BACK_ENDS|mark\.gpu)\b")


def pytest_addoption(parser):
    parser.addoption("--fake-driver", action="store_true", help="with -m gpu: rehearse over a fake CUDA driver")


def _is_gpu_run(config):
    return config.option.markexpr.strip() == "gpu"


def pytest_sessionstart(session):
    config = session.config
    if not _is_gpu_run(config):
        return
    try:
        import cinnpy as cn
    except ImportError as error:
        pytest.exit(f"the GPU tests need cinnpy's dependencies, all but llvmlite: {error}", 1)
    try:
        if config.option.fake_driver:
            _install_fake_driver(config)
        config.stash[_MACHINE] = _machine()
    except cn.BackendError as error:
        pytest.exit(f"the GPU tests cannot run. {str(error).partition(' To run the kernel')[0]}", 1)


def _install_fake_driver(config):
    from support.fake_driver import FakeDriver

    with tempfile.TemporaryDirectory() as folder:
        config.stash[FAKE_DRIVER] = FakeDriver(Path(folder), capacity=8 << 30)


def _machine():
    from cinnpy.backends.cuda import nvrtc
    from cinnpy.backends.cuda.runtime import driver

    gpus = []
    for ordinal in range(driver.call("cuDeviceGetCount") or 1):
        name = driver.call("cuDeviceGetName", 256, driver.call("cuDeviceGet", ordinal)).partition(b"\0")[0]
        gpus.append(f"{name.decode()} ({driver.arch_of(ordinal)})")
    major, minor = divmod(driver.call("cuDriverGetVersion") // 10, 100)
    return f"{', '.join(gpus)}; driver for CUDA {major}.{minor}; NVRTC {nvrtc.version()}"


def pytest_ignore_collect(collection_path, config):
    if _is_gpu_run(config) and collection_path.match("test_*.py"):
        return None if _HAS_GPU_TESTS.search(collection_path.read_text()) else True
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for path in {item.path for item in items if item.get_closest_marker("gpu")}:
        if not _HAS_GPU_TESTS.search(path.read_text()):
            raise pytest.UsageError(f"`-m gpu` would miss {path.name}, which does not match {_HAS_GPU_TESTS.pattern}")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    ran = _is_gpu_run(session.config) and not session.config.option.collectonly
    if ran and reporter and session.exitstatus == 0 and not reporter.stats.get("passed"):
        session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter, config):
    yield
    if _MACHINE not in config.stash:
        return
    stats, write = terminalreporter.stats, terminalreporter.write_line
    terminalreporter.section("REHEARSAL: nothing ran on a GPU" if config.option.fake_driver else "GPU summary")
    write(config.stash[_MACHINE])
    failures = [*stats.get("failed", []), *stats.get("error", [])]
    write(f"passed: {len(stats.get('passed', []))}")
    for name, count in collections.Counter(Path(report.fspath).name for report in failures).items():
        write(f"FAILED: {count} in {name}")
    reasons = [report.longrepr[2].removeprefix("Skipped: ") for report in stats.get("skipped", [])]
    for reason, count in collections.Counter(reasons).items():
        write(f"not run: {count}, {reason}")
