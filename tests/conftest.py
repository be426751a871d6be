import os
import tempfile

import pytest

os.environ.setdefault("CINNPY_VERIFY", "1")
pytest_plugins = ["gpu_run"]


@pytest.fixture(scope="session", autouse=True)
def private_cache():
    """Keeps the tests out of the user's own cache, and each run independent of the last."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("CINNPY_CACHE_DIR", folder)
        yield
