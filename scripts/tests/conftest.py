from pathlib import Path

import pytest

from fixtures.random_models import RECIPES
from fixtures.recipe import save


@pytest.fixture(scope="session")
def tiny() -> Path:
    return Path(__file__).parents[2] / "test-data/tiny-qwen3-moe"


@pytest.fixture(scope="session", params=["tiny", *RECIPES])
def checkpoint(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory, tiny: Path) -> Path:
    """The tiny model, then each random one."""
    if request.param == "tiny":
        return tiny
    folder = tmp_path_factory.mktemp(request.param)
    save(RECIPES[request.param], folder)
    return folder
