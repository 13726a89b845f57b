import pytest

from rayresume.core.runner import CacheKind
from rayresume.inputs.admission import InputProcessor
from tests.simulation import model
from tests.simulation.world import World


@pytest.fixture
def world():
    """A simulation with nothing left to chance but its delays."""
    world = World(0)
    world.shape, world.max_rows, world.step_seconds = model.shape(), None, 0.1
    world.window, world.recorder_bytes, world.prefix_cache, world.is_paged = 0, 1 << 20, lambda: True, lambda: True
    world.processor = InputProcessor(world.shape, 1000, {"eos_token_id": model.EOS}, decode=model.decode)
    world.num_blocks, world.cache_kind = lambda: 1000, lambda: CacheKind.POSITIONS
    yield world
    world.wind_up()
    assert not world.violations
