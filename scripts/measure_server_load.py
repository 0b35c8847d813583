"""Times 64 well-behaved streams while heavy requests arrive, and reports the server's peak memory. Linux only.

    python scripts/measure_server_load.py target/release/ascend-llm

Each kind of heavy request gets a phase, in which it is sent once a second and left open for that second. The last
phase sends them all. Every phase is compared with undisturbed ones just before and after it.
"""

import argparse
import contextlib
import itertools
import json
import re
import selectors
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TINY = Path(__file__).resolve().parents[1] / "test-data" / "tiny-qwen3-moe"
STREAMS = 64
MAX_RATIO, MAX_MIB = 2.0, 600

Address = tuple[str, int]


def post(route: str, **body: object) -> bytes:
    text = json.dumps(body).encode()
    return f"POST /v1/{route} HTTP/1.1\r\nConnection: close\r\nContent-Length: {len(text)}\r\n\r\n".encode() + text


def heavy_requests() -> dict[str, list[bytes]]:
    """What each kind sends, on a connection each."""
    question = {"role": "user", "content": "What is the capital of France?"}
    endless = {"max_tokens": 4000, "ignore_eos": True, "stream": True}
    shorter = endless | {"max_tokens": 700}
    stops = [f"{index:04d}" + "x" * 4092 for index in range(256)]
    long_message = {"role": "user", "content": "The capital of France is Paris. " * 450}
    tool = {"type": "function", "function": {"name": "f"}, "extra": [[0]] * 30_000}

    def patterns(count: int) -> bytes:
        schema = {"type": "object", "patternProperties": {f"^k{n}_": {"type": "integer"} for n in range(count)}}
        wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        return post("completions", prompt="Hi", max_tokens=1, response_format=wanted)

    return {
        "stop lists": [post("completions", prompt=["Hi"] * 30, n=128, stop=stops, **endless)],
        "128 choices of a long prompt": [post("chat/completions", messages=[long_message], n=128, max_tokens=0)],
        "unread streams": [
            post("chat/completions", messages=[question], n=128, logprobs=True, top_logprobs=20, **shorter)
        ],
        "hang-ups": [post("completions", prompt="Hi", n=8, **endless) + b"\r\n"],
        "schemas": [patterns(1000), patterns(1000), patterns(60)],
        "large JSON": [
            post("chat/completions", messages=[question | {"extra": [[0]] * 850_000}], max_tokens=1),
            post("chat/completions", messages=[question], n=128, tools=[tool], max_tokens=1),
        ],
        "stalled uploads": [post("completions", prompt=" " * (4 << 20))[:-1]] * 200,
    }


def disturb(address: Address, requests: list[bytes], until: float) -> Counter[str]:
    """Sends the requests over and over, and counts their statuses. `open` is one that had no answer yet."""
    statuses: Counter[str] = Counter()
    while (start := time.monotonic()) < until:
        with contextlib.ExitStack() as stack:
            clients = []
            for request in requests:
                clients.append(stack.enter_context(socket.create_connection(address, timeout=5)))
                with contextlib.suppress(OSError):
                    clients[-1].sendall(request)
            # Like their real counterparts, the stalled uploads stay.
            time.sleep(max(0.0, (until if len(requests) > 100 else start + 1) - time.monotonic()))
            for client in clients:
                client.setblocking(False)
                try:
                    statuses[client.recv(12)[9:].decode() or "closed"] += 1
                except OSError:
                    statuses["open"] += 1
    return statuses


class Streams:
    """Clients that each ask again when their answer ends. They only count events, so as to leave the server the CPU."""

    def __init__(self, address: Address) -> None:
        self.address, self.selector = address, selectors.DefaultSelector()
        self.last_token: dict[socket.socket, float] = {}
        self.lengths = itertools.cycle(range(96, 160))
        for _ in range(STREAMS):
            self.ask()

    def ask(self) -> None:
        client = socket.create_connection(self.address)
        fields = {"temperature": 0, "ignore_eos": True, "stream": True, "return_token_ids": True}
        client.sendall(post("completions", prompt="The capital of", max_tokens=next(self.lengths), **fields))
        self.selector.register(client, selectors.EVENT_READ, client)

    def read(self, until: float) -> tuple[float, float]:
        """The mean and the longest time between a stream's tokens, in milliseconds."""
        waited, tokens, longest = 0.0, 0, 0.0
        while time.monotonic() < until:
            for key, _ in self.selector.select(0.1):
                client = key.data
                data, now = client.recv(1 << 16), time.monotonic()
                if re.match(rb"HTTP/1.1 [^2]", data) or b'"error"' in data:
                    sys.exit(f"a well-behaved stream failed: {data!r}")
                if count := data.count(b"data: {"):
                    if client in self.last_token:
                        gap = now - self.last_token[client]
                        waited, tokens, longest = waited + gap, tokens + count, max(longest, gap)
                    self.last_token[client] = now
                if not data:
                    self.selector.unregister(client)
                    self.last_token.pop(client, None)
                    client.close()
                    self.ask()
        if not tokens:
            sys.exit("the streams got no tokens in a whole phase")
        return 1000 * waited / tokens, 1000 * longest


@contextlib.contextmanager
def serving(binary: str) -> Iterator[tuple[Address, int]]:
    flags = ["--device", "cpu", "--threads", "1", "--port", "0", "--kv-blocks", "512"]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen([binary, "serve", "--model", str(TINY), *flags], stderr=log) as server,
    ):
        try:
            while not (found := re.search(r"http://127\.0\.0\.1:(\d+)\n", Path(log.name).read_text())):
                if server.poll() is not None:
                    sys.exit(Path(log.name).read_text())
                time.sleep(0.1)
            yield ("127.0.0.1", int(found[1])), server.pid
        finally:
            server.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary", help="the ascend-llm command to measure")
    parser.add_argument("--seconds", type=float, default=5, help="the length of a phase (default: 5)")
    args = parser.parse_args()

    kinds = heavy_requests()
    phases = {name: [requests] for name, requests in kinds.items()} | {"all at once": list(kinds.values())}
    ratios = []
    with serving(args.binary) as (address, pid), ThreadPoolExecutor(len(kinds)) as threads:
        streams = Streams(address)

        def undisturbed() -> float:
            streams.read(time.monotonic() + 1)
            return streams.read(time.monotonic() + args.seconds / 2)[0]

        print(
            "| heavy requests | ms between tokens | undisturbed | ratio | longest gap, ms | peak MiB | their statuses |"
        )
        print("|---|---|---|---|---|---|---|")
        before = undisturbed()
        for name, senders in phases.items():
            until = time.monotonic() + args.seconds
            sending = [threads.submit(disturb, address, requests, until) for requests in senders]
            mean, longest = streams.read(until)
            while not all(sender.done() for sender in sending):
                streams.read(time.monotonic() + 1)
            statuses = sum((sender.result() for sender in sending), Counter[str]())
            after = undisturbed()
            quiet, before = statistics.mean([before, after]), after
            ratios.append(mean / quiet)
            seen = ", ".join(f"{count} of {status}" for status, count in sorted(statuses.items()))
            peak = int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) // 1024
            times = f"{mean:.1f} | {quiet:.1f} | {ratios[-1]:.2f} | {longest:.0f}"
            print(f"| {name} | {times} | {peak} | {seen} |", flush=True)
    print(f"\nWorst ratio {max(ratios):.2f} (limit {MAX_RATIO:.0f}); peak memory {peak} MiB (limit {MAX_MIB}).")
    sys.exit(max(ratios) > MAX_RATIO or peak >= MAX_MIB)


if __name__ == "__main__":
    main()
