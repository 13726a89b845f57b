"""A store in a dict, which can be down, frozen or full, and can lose or delay what it was asked to do."""

from rayresume.errors import MissingObjectError, StoreError


class FakeStore:
    url = "fake://run"

    def __init__(self, world=None):
        self.objects = {}
        self.world = world
        self.condition = None  # or "down", "frozen", "full", "flaky"

    def _reach(self):
        if self.condition in ("down", "frozen"):
            raise StoreError(f"The store is {self.condition}.")

    def _change(self, effect):
        self._reach()
        if self.condition == "full":
            raise StoreError("The store is full.")
        if self.condition == "flaky":
            world = self.world
            luck = world.rng.random()
            if luck < 0.3:
                effect()
                world.fired["reply lost"] += 1
                raise StoreError("The reply was lost.")
            if luck < 0.5:
                world.loop.later(world.rng.uniform(0, 8), effect)
                world.fired["late write"] += 1
                raise StoreError("The request timed out.")
        return effect()

    def get(self, key, start=None, stop=None):
        self._reach()
        if key not in self.objects:
            raise MissingObjectError(f"{key} does not exist.")
        return self.objects[key][start:stop]

    def put(self, key, data, *, durable=True):
        self._change(lambda: self.objects.update({key: data}))

    def create(self, key, data):
        def effect():
            if key not in self.objects and self.world:
                self.world.created(key, data)
            return self.objects.setdefault(key, data) == data

        return self._change(effect)

    def list(self, prefix=""):
        self._reach()
        folder = f"{prefix}/" if prefix else ""
        return {key: len(data) for key, data in sorted(self.objects.items()) if key.startswith(folder)}

    def delete(self, keys):
        keys = list(keys)

        def effect():
            for key in keys:
                self.objects.pop(key, None)

        self._change(effect)
