"""The queue alone, in bounded memory. Usage: python benchmarks/online_queue.py [REQUESTS]"""

import resource
import sys
import time

import numpy as np

from qba_gym.scheduling.online import OnlineQueue
from qba_gym.scheduling.rules import HRRN, QBA, Setting
from qba_gym.scheduling.state import CURRENT_WAITS, RECENT_WAITS, Aging, Terms

WAVE = 1000
QUEUES = {
    "QBA, recent waits": (Setting(QBA), Aging(RECENT_WAITS, 1000)),
    "QBA, current waits": (Setting(QBA), Aging(CURRENT_WAITS)),
    "HRRN": (Setting(HRRN), Aging(RECENT_WAITS, 1000)),
}


def serve_a_wave(queue, stream, now):
    """WAVE requests join the backlog and as many leave. A tenth of those give up before they start."""
    for prompt in stream.integers(1, 2000, WAVE).tolist():
        now += 0.01
        queue.arrive(now, prompt, prompt > 1700)
    for served in range(WAVE):
        if served % 4 == 0:
            queue.begin_batch(now)
        handle = queue.peek()
        if served % 10:
            queue.start(handle)
            queue.prompt_done(handle)
        queue.finish(handle, 100)
    return now


def main(requests):
    for name, (setting, aging) in QUEUES.items():
        queue, stream, now = OnlineQueue(setting, aging, Terms()), np.random.default_rng(0), 0.0
        for _ in range(WAVE):
            queue.arrive(now, 100, False)
        began, held = time.process_time(), set()
        for _ in range(requests // WAVE):
            now = serve_a_wave(queue, stream, now)
            held.add(sum(array.nbytes for array in queue.arrays[1:]))
        assert len(held) == 1, "the queue grew"
        print(
            f"{name}: {requests:,} requests, {(time.process_time() - began) / requests * 1e6:.1f} µs each, "
            f"a steady {held.pop() // 1024} kB; peak {resource.getrusage(0).ru_maxrss // 1024} MB"
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 10_000_000)
