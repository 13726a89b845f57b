"""A chaos script of your own, with nothing but Ray: kill a random stage actor now and then.

RAY_ADDRESS=auto python examples/kill_by_name.py [KILLS [SECONDS]]
"""

import random
import sys
import time

import ray

kills, seconds = int(sys.argv[1]) if sys.argv[1:] else 3, float(sys.argv[2]) if sys.argv[2:] else 30

ray.init(address="auto", namespace="rayresume")
for _ in range(kills):
    time.sleep(seconds)
    # Such as rayresume-3fa2c1-stage0-4. A spare that has become a stage keeps its name: rayresume-3fa2c1-spare-2.
    names = [name for name in ray.util.list_named_actors() if name.startswith("rayresume-")]
    if names:
        ray.kill(ray.get_actor(name := random.choice(names)))
        print("killed", name)
