"""The server's throughput against the Python API's, whether it fails or grows while its stages are killed, and
whether one heavy request stalls the other clients.

    python -m benchmarks.serving [--throughput] [--soak] [--stalls]

The API gets all the prompts in one `generate` call, and the server gets each from a streaming client of its own. The
two take turns, each beside the other at rest. The clients run on the same machine, and count against the server.

While each heavy request runs, one client reads a long stream and another sends short requests one after the other. The
figure is the longest time that either waits for a token, so it includes the time that a new request takes to start.
"""

import argparse
import asyncio
import contextlib
import json
import socket
import statistics
import sys
import tempfile
import time
import uuid
from collections import Counter
from itertools import pairwise
from pathlib import Path

import aiohttp
import psutil

import rayresume
from benchmarks.workloads import requests
from rayresume import chaos

GREEDY = {"temperature": 0, "ignore_eos": True}
STALL_LIMIT, HEAVY_TIMEOUT = 2.0, 60  # seconds


class Server:
    def __init__(self, args: argparse.Namespace, folder: str) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url, self.run_dir, self._log = f"http://127.0.0.1:{port}", f"{folder}/run", Path(folder, "log")
        flags = ["--model", args.model, "--stages", str(args.stages), "--port", str(port), "--run-dir", self.run_dir]
        flags += ["--keep-seconds", "60"]  # so that the soak sees the journal level off
        flags += ["--setting", "prefix_cache=false"]
        with self._log.open("w") as log:
            self.process = psutil.Popen([sys.executable, "-m", "rayresume", "serve", *flags], stderr=log)

    def wait(self) -> None:
        while "Serving" not in self._log.read_text():
            if self.process.poll() is not None:
                sys.exit(self._log.read_text())
            time.sleep(0.5)

    def megabytes(self) -> dict[str, float]:
        """Private memory by kind of process. Of stages, which come and go, the largest."""
        sizes = dict.fromkeys(
            ["ServeReplica", "ProxyActor", "ServeController", "gcs_server", "raylet", "StageActor"], 0
        )
        for process in self.process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                program = "".join(process.cmdline()[:1])
                for kind in (kind for kind in sizes if kind in program):
                    memory = process.memory_info()
                    sizes[kind] = max(sizes[kind], memory.rss - memory.shared)
        journal = 0
        for file in Path(self.run_dir).rglob("*.*"):
            with contextlib.suppress(OSError):
                journal += file.stat().st_size
        return {kind: size / 1e6 for kind, size in (sizes | {"journal on disk": journal}).items()}

    async def stream(self, session: aiohttp.ClientSession, prompt: list[int], new: int) -> str:
        body = {"prompt": prompt, "max_tokens": new, "stream": True, **GREEDY}
        body["stream_options"], key = {"include_usage": True}, {"Idempotency-Key": uuid.uuid4().hex}
        async with session.post(f"{self.url}/v1/completions", json=body, headers=key, raise_for_status=True) as reply:
            *chunks, last = [json.loads(line[6:]) async for line in reply.content if line.startswith(b"data: {")]
        if last.get("usage", {}).get("completion_tokens") != new:
            raise ValueError(f"a stream ended with {last}")
        return "".join(chunk["choices"][0]["text"] for chunk in chunks)


def session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(total=None))


def throughput(server: Server, prompts: list[list[int]], args: argparse.Namespace) -> None:
    async def served(new: int) -> list[str]:
        async with session() as http:
            return await asyncio.gather(*(server.stream(http, prompt, new) for prompt in prompts))

    with rayresume.Pipeline(args.model, prefix_cache=False, stages=args.stages, progress=False) as pipe:
        sides = {
            "api": lambda new: [r.text for r in pipe.generate(prompts, max_new_tokens=new, **GREEDY)],
            "server": lambda new: asyncio.run(served(new)),
        }
        for side in sides.values():
            side(2)
        rates: dict[str, list[float]] = {name: [] for name in sides}
        texts = {}
        for turn in range(args.rounds):
            for name in sorted(sides, reverse=bool(turn % 2)):
                began = time.perf_counter()
                texts[name] = sides[name](args.new_tokens)
                rates[name].append(len(prompts) * args.new_tokens / (time.perf_counter() - began))
    for name, each in rates.items():
        print(f"{name}: {' '.join(f'{rate:.0f}' for rate in each)} tokens/s")
    share = statistics.median(ours / api for ours, api in zip(rates["server"], rates["api"], strict=True))
    same = sum(ours == api for ours, api in zip(texts["server"], texts["api"], strict=True))
    print(f"{len(prompts)} streaming clients get {share:.0%} of the API's throughput; {same} got the same text.")


def kills(server: Server, args: argparse.Namespace, end: float) -> int:
    done = 0
    while (due := end - args.seconds + (done + 0.5) * args.every) < end:
        time.sleep(max(0, due - time.monotonic()))
        chaos.kill(server.run_dir, done % args.stages)
        done += 1
    return done


async def soak(server: Server, prompts: list[list[int]], args: argparse.Namespace) -> bool:
    tally, memory = Counter[str](), []

    async def client(prompt: list[int], expected: str) -> None:
        while time.monotonic() < end:
            try:
                tally["same" if await server.stream(http, prompt, args.new_tokens) == expected else "different"] += 1
            except (aiohttp.ClientError, ValueError) as error:
                tally["failed"] += 1
                print(f"A request failed: {error}")
                await asyncio.sleep(1)

    async def measure() -> None:
        while time.monotonic() < end:
            memory.append(await asyncio.to_thread(server.megabytes))
            await asyncio.sleep(args.seconds / 100)

    async with session() as http:
        calm = await asyncio.gather(*(server.stream(http, prompt, args.new_tokens) for prompt in prompts))
        end = time.monotonic() + args.seconds
        killing = asyncio.to_thread(kills, server, args, end)
        killed, *_ = await asyncio.gather(killing, measure(), *map(client, prompts, calm))
    await asyncio.sleep(2)  # for the next heartbeat
    recoveries = len(rayresume.open_run(server.run_dir).status()["recoveries"])
    print(f"{killed} kills and {recoveries} recoveries in {args.seconds:.0f} s. Of {tally.total()} requests,", end=" ")
    print(f"{tally['failed']} failed, and {tally['different']} differed from the text without faults.")
    print("Peak MB in each fifth of the time:")
    fifths = [memory[len(memory) * n // 5 : len(memory) * (n + 1) // 5] for n in range(5)]
    for kind in memory[0]:
        print(f"  {kind:16}", *(f"{max((one[kind] for one in fifth), default=0):7.1f}" for fifth in fifths))
    return not tally["failed"] and recoveries > 0


def heavy_requests(vocabulary: int) -> dict[str, list[dict]]:
    """For each case, the bodies that are sent at once."""
    ids, text = [token % vocabulary for token in range(500)], {"prompt": "Once upon a time"}
    echo = {"prompt": [ids] * 4, "n": 128, "temperature": 0, "echo": True, "logprobs": 20}
    return {
        "nothing": [],
        "256 beams, 200 EOS ids": [text | {"num_beams": 256, "max_tokens": 3, "eos_token_id": [2] * 200}],
        "1,000 beams": [text | {"num_beams": 1000, "max_tokens": 3}],
        "256 beams behind a long request": [text | {"num_beams": 256, "max_tokens": 16}],
        "a 164 MB reply": [echo],
        "a 40 MB reply, within the limit": [echo | {"n": 32}],
        "8 words of 2 MiB": [{"prompt": "a" * ((2 << 20) - 100)}] * 8,
        "5,000 stop strings and a long one": [text | {"stop": [*(f"stop {n}" for n in range(5000)), "x" * 100_000]}],
        "5,000 stop strings, within the limit": [text | {"stop": [f"stop {n}" for n in range(5000)], "max_tokens": 64}],
        "1,000 prompts with a full logit_bias": [
            {"prompt": [ids[:4]] * 1000, "logit_bias": dict.fromkeys(range(vocabulary), 1)}
        ],
    }


async def stall(server: Server, http: aiohttp.ClientSession, bodies: list[dict]) -> tuple[float, float, list[str]]:
    """The longest wait for a token, the peak of `Server.megabytes` in all, and how the heavy requests ended."""
    url, arrivals, sizes = f"{server.url}/v1/completions", ([], []), [0.0]

    async def bystander(times: list[float], tokens: int) -> None:
        body = {"prompt": "The sky is blue because", "max_tokens": tokens, "stream": True, **GREEDY}
        while True:
            async with http.post(url, json=body) as reply:
                if reply.status == 429:  # the heavy request has filled the server, which counts as waiting
                    await asyncio.sleep(0.1)
                    continue
                reply.raise_for_status()
                async for line in reply.content:
                    if line.startswith(b'data: {"id"'):
                        times.append(time.monotonic())

    async def measure() -> None:
        while True:
            sizes.append(sum((await asyncio.to_thread(server.megabytes)).values()))
            await asyncio.sleep(0.5)

    async def heavy(data: str) -> str:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(HEAVY_TIMEOUT), http.post(url, data=data) as reply:
                async for _ in reply.content.iter_any():
                    pass
                return str(reply.status)
        return f"no answer in {HEAVY_TIMEOUT} s"

    encoded = list(map(json.dumps, bodies))
    async with asyncio.TaskGroup() as group:
        others = [group.create_task(work) for work in (*map(bystander, arrivals, (2000, 4)), measure())]
        while not all(arrivals):
            await asyncio.sleep(0.1)
        began = time.monotonic()
        endings = await asyncio.gather(*map(heavy, encoded))
        await asyncio.sleep(2 * STALL_LIMIT)  # work that goes on after the request has ended counts too
        ended = time.monotonic()
        for task in others:
            task.cancel()
    gaps = [b - a for times in arrivals for a, b in pairwise([began, *(t for t in times if t > began), ended])]
    return max(gaps), max(sizes), sorted(set(endings))


async def stalls(server: Server, args: argparse.Namespace) -> bool:
    longest = 0.0
    async with session() as http:
        for name, bodies in heavy_requests(args.vocabulary).items():
            gap, megabytes, endings = await stall(server, http, bodies)
            print(f"{name:38} longest gap {gap:5.1f} s, peak {megabytes:5.0f} MB  {', '.join(endings)}", flush=True)
            longest = max(longest, gap)
    return longest < STALL_LIMIT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = ("throughput", "soak", "stalls")
    for part in parts:
        parser.add_argument(f"--{part}", action="store_true", help="only this part")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--vocabulary", type=int, default=49000, help="prompts keep below this token")
    counts = {
        "stages": 2,
        "clients": 64,
        "prompt-tokens": 16,
        "new-tokens": 64,
        "rounds": 3,
        "seconds": 300,
        "every": 20,
    }
    for name, default in counts.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    args = parser.parse_args()
    chosen = [part for part in parts if getattr(args, part)] or parts
    workload = requests([(args.prompt_tokens, args.new_tokens)] * args.clients)
    prompts = [[token % args.vocabulary for token in prompt] for prompt, _ in workload]

    with tempfile.TemporaryDirectory() as folder:
        server = Server(args, folder)
        try:
            server.wait()
            if "throughput" in chosen:
                throughput(server, prompts, args)
            soaked = "soak" not in chosen or asyncio.run(soak(server, prompts, args))
            steady = "stalls" not in chosen or asyncio.run(stalls(server, args))
            if not (soaked and steady):
                sys.exit(1)
        finally:
            server.process.terminate()
            server.process.wait()


if __name__ == "__main__":
    main()
