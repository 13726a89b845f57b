"""The server's throughput against the Python API's, and whether it fails or grows while its stages are killed.

    python -m benchmarks.serving [--throughput] [--soak]

The API gets all the prompts in one `generate` call, and the server gets each from a streaming client of its own. The
two take turns, each beside the other at rest. The clients run on the same machine, and count against the server.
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
from pathlib import Path

import aiohttp
import psutil

import rayresume
from benchmarks.workloads import requests
from rayresume import chaos

GREEDY = {"temperature": 0, "ignore_eos": True}


class Server:
    def __init__(self, args: argparse.Namespace, folder: str) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url, self.run_dir, self._log = f"http://127.0.0.1:{port}", f"{folder}/run", Path(folder, "log")
        flags = ["--model", args.model, "--stages", str(args.stages), "--port", str(port), "--run-dir", self.run_dir]
        flags += ["--keep-seconds", "60"]  # so that the soak sees the journal level off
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

    with rayresume.Pipeline(args.model, stages=args.stages, progress=False) as pipe:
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--throughput", action="store_true", help="only this part")
    parser.add_argument("--soak", action="store_true", help="only this part")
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
    workload = requests([(args.prompt_tokens, args.new_tokens)] * args.clients)
    prompts = [[token % args.vocabulary for token in prompt] for prompt, _ in workload]

    with tempfile.TemporaryDirectory() as folder:
        server = Server(args, folder)
        try:
            server.wait()
            if args.throughput or not args.soak:
                throughput(server, prompts, args)
            if (args.soak or not args.throughput) and not asyncio.run(soak(server, prompts, args)):
                sys.exit(1)
        finally:
            server.process.terminate()
            server.process.wait()


if __name__ == "__main__":
    main()
