import os

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", OMP_NUM_THREADS="1", SDL_VIDEODRIVER="dummy")

import pytest
from helpers import SCRIPTS, WITH_REPLAY
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


@pytest.fixture(params=SCRIPTS, scope="session")
def algo(request):
    """Each of the deep scripts in turn."""
    return SCRIPTS[request.param]


@pytest.fixture(params=WITH_REPLAY, scope="session")
def replaying(request):
    """Each of those that have a replay and a target network."""
    return SCRIPTS[request.param]
