import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def reference_data():
    folder = os.environ.get("CTRSERVE_REFERENCE_DATA")
    if not folder:
        pytest.skip("CTRSERVE_REFERENCE_DATA does not name the folder of real logs and checkpoints")
    return Path(folder)
