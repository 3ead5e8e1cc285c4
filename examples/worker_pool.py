"""Worker processes in one group: each job goes to one of them.

Run it with `python -m examples.worker_pool [ADDRESS]`.
"""

import math
import multiprocessing
import sys

import rbmq

WORKERS = 3
JOBS = 30
NUMBERS_PER_JOB = 1000


def is_prime(number: int) -> bool:
    return number > 1 and all(number % each for each in range(2, math.isqrt(number) + 1))


def work(address: str, name: str) -> None:
    with (
        rbmq.Subscriber(address, "jobs.primes", group="workers", name=name) as jobs,
        rbmq.Publisher(address, name=name) as results,
    ):
        jobs.subscribe("jobs.stop")  # Outside the group, so that every worker gets it.
        results.publish("pool.ready", name)
        for job in jobs:
            if job.topic == "jobs.stop":
                break
            start = int(job.data)
            primes = sum(map(is_prime, range(start, start + NUMBERS_PER_JOB)))
            results.publish("pool.result", str(primes), {"worker": name})


def main(address: str) -> None:
    with rbmq.Subscriber(address, "pool.*") as pool, rbmq.Publisher(address) as jobs:
        spawn = multiprocessing.get_context("spawn")
        workers = [
            spawn.Process(target=work, args=(address, f"worker-{number}"), daemon=True)
            for number in range(WORKERS)
        ]
        for worker in workers:
            worker.start()
        # Nothing is kept for a group that has no member yet.
        for _ in workers:
            pool.receive(timeout=60)

        jobs.publish_many("jobs.primes", (str(job * NUMBERS_PER_JOB) for job in range(JOBS)))
        results = [pool.receive(timeout=60) for _ in range(JOBS)]
        jobs.publish("jobs.stop", b"")
        for worker in workers:
            worker.join()

    busy = {result.headers["worker"] for result in results}
    print(f"{len(busy)} workers did {len(results)} jobs")
    print(f"{sum(int(result.data) for result in results)} primes below {JOBS * NUMBERS_PER_JOB}")


if __name__ == "__main__":
    with rbmq.Broker(sys.argv[1] if sys.argv[1:] else "127.0.0.1:0") as broker:
        main(broker.address)
