"""All that can go wrong. Each fault returns whether it found something to happen to."""

import math

from rayresume.journal.format import ACTIVATIONS, LOG, RESULTS, SNAPSHOTS
from tests.simulation.executor import FakeEngine, FakeHandle

FAULTS = []


def fault(weight):
    return lambda function: FAULTS.extend([function] * weight) or function


def _stage(world):
    return world.pick([a for d in world.running() for a in d.executor.actors() if isinstance(a, FakeHandle)])


def _engine(world):
    return world.pick([a for d in world.running() for a in d.executor.actors() if isinstance(a, FakeEngine)])


def _node(world):
    return world.pick([node for d in world.running() for node in d.executor.reservations if not node.is_dead])


def _for_a_while(world, target, name, value, longest):
    world.loop.later(world.rng.uniform(0, longest), setattr, target, name, getattr(target, name))
    setattr(target, name, value)
    return True


@fault(6)
def kill_stage(world):
    if handle := _stage(world):
        handle.die(*world.rng.choice([("its process died", True), ("killed by ray.kill", False)]))
    return handle


@fault(3)
def kill_engine(world):
    if engine := _engine(world):
        engine.die("its process died", crashed=True)
    return engine


@fault(2)
def kill_node(world):
    for node in (nodes := [_node(world), _node(world)]):
        if node:
            node.die()
    return any(nodes)


@fault(3)
def lose_capacity(world):
    """Nodes die, and for a while little more can be had than what is given back."""
    if world.room < math.inf or not kill_node(world):
        return False
    return _for_a_while(world, world, "room", world.rng.choice([0, 0, 1]), 30)


@fault(4)
def break_every_replica(world):
    """Each loses a node, and for a while there is no other."""
    driver = world.pick([each for each in world.running() if each.fleet and each.fleet.replicas[1:]])
    stages = [world.pick(replica.present()) for replica in driver.fleet.replicas] if driver else []
    if world.room < math.inf or not any(stages):
        return False
    for stage in filter(None, stages):
        stage.reservation.die()
    return _for_a_while(world, world, "room", 0, 30)


@fault(1)
def drain_node(world):
    if node := _node(world):
        node.drain()
    return node


def _freeze(world, actor):
    if actor and not actor.process.halted:
        actor.process.halted = True
        world.loop.later(world.rng.uniform(0, 12), lambda: actor.death or actor.process.thaw())
        return True
    return False


@fault(2)
def freeze_stage(world):
    return _freeze(world, _stage(world))


@fault(3)
def freeze_engine(world):
    return _freeze(world, _engine(world))


@fault(1)
def stick_stage(world):
    if handle := _stage(world):
        handle.stuck = True
    return handle


@fault(1)
def slow_stage(world):
    if handle := _stage(world):
        handle.slow = 12  # longer than the timeout for a stuck one
    return handle


@fault(2)
def kill_driver(world):
    if driver := world.pick(world.running()):
        driver.kill()
    return driver


@fault(2)
def freeze_driver(world):
    if driver := world.pick(world.running()):
        driver.process.halted = True
        world.loop.later(world.rng.uniform(0, 25), driver.process.thaw)
    return driver


@fault(1)
def interrupt_driver(world):
    if driver := world.pick([driver for driver in world.running() if driver.active_run]):
        driver.active_run.stop()
    return driver


@fault(2)
def start_second_driver(world):
    return world.start_driver(take_over=world.rng.random() < 0.5)


@fault(4)
def upset_store(world):
    condition = world.rng.choice(["down", "frozen", "full", "flaky", "flaky"])
    if world.store.condition is None:
        world.fired[f"store {condition}"] += 1
        return _for_a_while(world, world.store, "condition", condition, 20)
    return False


def _damage(world, key):
    objects, at = world.store.objects, world.rng.randrange(len(world.store.objects[key]))
    match world.rng.choice(["delete", "truncate", "flip", "flip"]):
        case "delete":
            del objects[key]
        case "truncate":
            objects[key] = objects[key][: max(1, at)]
        case "flip":
            at = world.rng.choice([at, len(objects[key]) - 1 - at % 16 % len(objects[key])])
            objects[key] = objects[key][:at] + bytes([objects[key][at] ^ 1 << at % 8]) + objects[key][at + 1 :]


@fault(4)
def damage_activations(world):
    keys = [key for key in world.store.objects if key.startswith(ACTIVATIONS) and world.rng.random() < 0.4]
    for key in keys:
        _damage(world, key)
    return keys and kill_stage(world)


@fault(1)
def damage_log(world):
    """With every driver dead, as the salvage that it calls for requires."""
    key = world.pick([key for key in world.store.objects if key.startswith((LOG, SNAPSHOTS, RESULTS))])
    if key is None or world.fired["damage_log"] or not world.stop_everything():
        return False
    world.loop.later(world.QUIET, lambda: key in world.store.objects and _damage(world, key))
    return True
