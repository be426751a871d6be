import gc
import os
import sys
import tempfile

import pytest

os.environ.setdefault("CINNPY_VERIFY", "1")
# The workers fill the cores, so a thread that spins takes time from another test.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
pytest_plugins = ["support.gpu_run"]


def pytest_collection_finish():
    """With PyTorch imported, collecting garbage would take a tenth of the time."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Off Linux there is no NVRTC and no emulator, so a test that reaches either is skipped."""
    try:
        return (yield)
    except Exception as error:
        if sys.platform != "linux" and "That needs Linux" in str(error):
            pytest.skip("needs NVRTC or the CUDA emulator, and so Linux")
        raise


@pytest.fixture(scope="session", autouse=True)
def private_cache():
    """Keeps the tests out of the user's own cache, and each run independent of the last."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("CINNPY_CACHE_DIR", folder)
        yield
