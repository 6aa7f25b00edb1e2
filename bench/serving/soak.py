"""Soak the server on loopback: many connections, malformed requests, swaps, SIGHUP and killed workers.

Every answer is checked against Keras. It needs Linux, and exits with 1 if anything went wrong.
"""

import asyncio
import json
import os
import random
import re
import signal
import sys
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path
from subprocess import Popen
from tempfile import TemporaryDirectory

import numpy as np

from bench.serving.process import free_port, running, workers_of
from fastinfer.graph.oracle import Array

CONNECTIONS, SWAPS, WORKERS = 64, 20, 2
_KILLS_AFTER_SWAPS, _SETTLED_AFTER_SWAP = (3, 6), 12
_FLAT_MEGABYTES = 8
_FEATURES, _ROW_COUNTS = 16, (1, 1, 1, 2, 40)  # one row runs inline, and forty go through the queue
_MALFORMED = [
    b"",
    b"{",
    b"[]",
    b'{"instances":[[1]]}',
    b'{"instances":[[1,2],[3]]}',
    b'{"inputs":"x"}',
    b"[" * 5000,
]


def make_versions(folder: Path, rows: Array) -> dict[int, Array]:
    """Saves each version, and returns Keras's results for each."""
    import keras

    layers = [keras.layers.Dense(units, "tanh") for units in (512, 512, 2)]
    model, expected = keras.Sequential([keras.Input((_FEATURES,), name="x"), *layers]), {}
    for version in range(1, SWAPS + 2):
        rng = np.random.default_rng(version)
        model.set_weights([rng.normal(0, len(x) ** -0.5, x.shape) for x in model.get_weights()])
        model.save(folder / f"{version}.keras")
        expected[version] = np.asarray(model(rows))
    return expected


class Soak:
    def __init__(self, folder: Path) -> None:
        self.folder, self.port = folder, free_port()
        self.rows = np.random.default_rng(0).standard_normal((200, _FEATURES)).round(2).astype("float32")
        self.expected = make_versions(folder, self.rows)
        self.counts: Counter[str] = Counter()
        self.losses: list[tuple[int, float]] = []  # the client's port, and the time
        self.serving: dict[int, int] = {}  # the version that each client saw last
        self.megabytes: list[float] = []

    def publish(self, version: int) -> None:
        """In two halves, as a slow copy would."""
        content, target = (self.folder / f"{version}.keras").read_bytes(), self.folder / f"model/{version}"
        target.mkdir(parents=True, exist_ok=True)
        is_begun = (target / "model.keras").exists()
        (target / "model.keras").write_bytes(content if is_begun else content[: len(content) // 2])

    async def client(self, number: int) -> None:
        rng = random.Random(number)
        while True:
            port = 0
            try:
                reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
                port = writer.get_extra_info("sockname")[1]
                with closing(writer):
                    while rng.random() > 0.002:
                        await asyncio.wait_for(self.exchange(number, rng, reader, writer), 30)
                    writer.write(b"\x00 this is not HTTP\r\n\r\n")
                    await reader.read()
            except (OSError, EOFError):
                self.losses.append((port, time.monotonic()))

    async def exchange(
        self, number: int, rng: random.Random, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        chosen = rng.sample(range(len(self.rows)), rng.choice(_ROW_COUNTS))
        x, is_v2, is_malformed = self.rows[chosen], rng.random() < 0.5, rng.random() < 0.1
        tensor = {"name": "x", "datatype": "FP32", "shape": x.shape, "data": x.ravel().tolist()}
        request = {"inputs": [tensor]} if is_v2 else {"instances": x.tolist()}
        body = rng.choice(_MALFORMED) if is_malformed else json.dumps(request).encode()
        path = b"/v2/models/model/infer" if is_v2 else b"/v1/models/model:predict"
        writer.write(b"POST %b HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%b" % (path, len(body), body))
        head = await reader.readuntil(b"\r\n\r\n")
        reply = json.loads(await reader.readexactly(int(re.findall(rb"(?i)content-length: (\d+)", head)[0])))
        if (status := int(head.split()[1])) != (400 if is_malformed else 200):
            self.counts[f"wrong status {status}"] += 1
        elif is_malformed:
            self.counts["refused"] += 1
        else:
            y = np.reshape(reply["outputs"][0]["data"] if is_v2 else reply["predictions"], (len(x), -1))
            versions = [int(reply["model_version"])] if is_v2 else self.expected
            fitting = [n for n in versions if abs(y - self.expected[n][chosen]).max() < 2e-5]
            self.counts["right" if fitting else "wrong answer"] += 1
            self.serving[number] = fitting[0] if fitting else 0

    async def run(self, server: Popen[bytes]) -> int:
        """Returns how many requests were lost outside a killed worker."""
        clients = [asyncio.create_task(self.client(number)) for number in range(CONNECTIONS)]
        kills: list[tuple[float, set[int]]] = []  # when, and the clients of the other worker
        for swap in range(1, SWAPS + 1):
            for _ in range(2):
                self.publish(swap + 1)
                await asyncio.sleep(0.5)
                server.send_signal(signal.SIGHUP)
            async with asyncio.timeout(60):
                while list(self.serving.values()) != [swap + 1] * CONNECTIONS:
                    await asyncio.sleep(0.05)
            if swap in _KILLS_AFTER_SWAPS:
                while not all(
                    map(_client_ports, workers_of(server))
                ):  # the last replacement has yet to serve
                    await asyncio.sleep(0.05)
                survivor, victim = workers_of(server)
                os.kill(victim, signal.SIGSTOP)
                killed_at = time.monotonic()
                await asyncio.sleep(0.3)  # so that the survivor has accepted all that are its own
                kills.append((killed_at, _client_ports(survivor)))
                os.kill(victim, signal.SIGKILL)
            elif swap >= _SETTLED_AFTER_SWAP:
                self.megabytes.append(max(map(_resident_megabytes, workers_of(server))))
        for client in clients:
            client.cancel()
        return sum(
            all(port in spared or not 0 <= when - killed_at < 2 for killed_at, spared in kills)
            for port, when in self.losses
        )


def _client_ports(pid: int) -> set[int]:
    sockets = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            sockets.add(str(descriptor.readlink()))
    connections = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    return {int(x[2].split(":")[1], 16) for x in connections if f"socket:[{x[9]}]" in sockets} - {0}


def _resident_megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def main() -> int:
    with TemporaryDirectory() as name, (Path(name) / "log").open("wb") as log:
        soak = Soak(Path(name))
        soak.publish(1)
        soak.publish(1)
        flags = [
            f"--rest_api_port={soak.port}",
            f"--workers={WORKERS}",
            "--file_system_poll_wait_seconds=0.2",
        ]
        with running(
            ["-m", "fastinfer", "serve", f"{name}/model", "--port=0", *flags], soak.port, log
        ) as server:
            stray_losses = asyncio.run(soak.run(server))
            workers = len(workers_of(server))
    half = len(soak.megabytes) // 2
    early, late = max(soak.megabytes[:half]), max(soak.megabytes[half:])
    print(f"{CONNECTIONS} connections, {SWAPS} swaps: {dict(soak.counts)}")
    print(f"Lost: {len(soak.losses) - stray_losses} in killed workers, and {stray_losses} elsewhere")
    print(
        f"{workers} workers at the end. The larger had up to {early:.1f} MB early on, and {late:.1f} MB late"
    )
    is_sound = set(soak.counts) == {"right", "refused"} and not stray_losses and workers == WORKERS
    return 0 if is_sound and late - early < _FLAT_MEGABYTES else 1


if __name__ == "__main__":
    sys.exit(main())
