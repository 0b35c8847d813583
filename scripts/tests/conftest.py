from collections.abc import Iterator
from pathlib import Path

import pytest
from serving import GRANITE, Served, serving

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


@pytest.fixture(scope="session")
def toy(tiny: Path) -> Iterator[Served]:
    with serving(str(tiny)) as server:
        yield server


@pytest.fixture(scope="session")
def granite() -> Iterator[Served]:
    with serving(GRANITE) as server:
        yield server
