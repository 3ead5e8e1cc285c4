import json
import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

from rbmq._bench.processes import RunFailed, child, forking_workers, worker
from tests.support.children import say
from tests.support.waiting import WAIT, until

BRIEFLY = {"rbmq.cli._bench._REPEATS": 2, "rbmq.cli._bench._SECONDS_PER_RUN": 0.02}


def is_running(pid):
    try:
        return "State:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_json_has_one_row_of_figures_per_config(start, config, make_config):
    paths = [str(config), str(make_config(buffer_size="64KiB"))]
    options = [f"--config={path}" for path in paths]
    options += ["--size=1KiB", "--subscribers=2", "--json"]
    began = time.monotonic()
    status, out, _ = start("bench", *options, constants=BRIEFLY).finish()
    elapsed = time.monotonic() - began
    rows = [json.loads(line) for line in out.splitlines()]
    assert (status, [row["config"] for row in rows]) == (0, paths)
    for row in rows:
        assert (row["size"], row["subscribers"]) == (1024, 2)
        assert row["megabytes_per_second"] == pytest.approx(row["messages_per_second"] * 1024e-6)
        # These hold on any machine, and a figure in the wrong unit breaks them. Each run lies
        # within the command's time, and a flood has a thousand messages or more. No trip through
        # three processes takes under a microsecond, and no copy of a kibibyte under a nanosecond.
        assert row["messages_per_second"] >= 1000 / elapsed
        assert 1 <= row["round_trip_p50_us"] <= row["round_trip_p99_us"] <= elapsed * 1e6
        cpu_seconds_per_message = row["broker_cpu_seconds_per_million"] / 1e6
        assert 1e-9 <= cpu_seconds_per_message <= elapsed * os.cpu_count() / 1000


def test_the_table_shows_a_file_name_as_it_is(start, config, tmp_path):
    path = tmp_path / "[bold]:smile:.toml"
    path.write_bytes(config.read_bytes())
    status, out, _ = start("bench", "--config", path, constants=BRIEFLY).finish()
    name, *figures = out.decode().splitlines()[-1].split()
    assert (status, name, len(figures)) == (0, str(path), 5)


def test_a_payload_over_the_brokers_limit_exits_1(start, make_config):
    config = make_config(broker={"max_message_size": "4KiB"})
    command = start("bench", "--size", "8KiB", "--config", config)
    status, out, err = command.finish()
    assert (status, out) == (1, b"")
    assert "MessageTooLarge" in err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_an_interrupted_run(start, number):
    command = start("bench", constants={"rbmq.cli._bench._SECONDS_PER_RUN": 2 * WAIT})
    harness = psutil.Process(command.pid)
    # A broker, a subscriber, a publisher, and the interpreter from which they are forked.
    family = until(lambda: len(found := harness.children(recursive=True)) == 4 and found)
    pids = [each.pid for each in family]
    command.send_signal(number)
    assert command.wait(WAIT) != 0
    until(lambda: not any(map(is_running, pids)))


@pytest.mark.slow
@pytest.mark.tcp_only
def test_the_shipped_configs_stand_side_by_side(start):
    paths = [str(Path(__file__).parents[3] / f"configs/{name}.toml") for name in ("tcp", "shm")]
    status, out, _ = start("bench", "--config", paths[0], "--config", paths[1]).finish()
    assert status == 0
    assert [row.rsplit(maxsplit=5)[0] for row in out.decode().splitlines()[-2:]] == paths


def interrupt_a_fork():
    os.register_at_fork(after_in_parent=lambda: signal.raise_signal(signal.SIGINT))
    try:
        with child([sys.executable, "-c", ""]):
            say("lost")
    except KeyboardInterrupt:
        say("interrupted")


@pytest.mark.tcp_only
def test_a_ctrl_c_that_comes_while_a_child_starts_is_not_lost(spawn):
    assert spawn(interrupt_a_fork).hear() == "interrupted"


def interrupt_an_order():
    def interrupt_between_the_job_and_its_descriptor(event, _arguments):
        if event == "socket.sendmsg":
            signal.raise_signal(signal.SIGINT)

    try:
        with forking_workers(), worker("first", callable, {}):
            sys.addaudithook(interrupt_between_the_job_and_its_descriptor)
            with worker("second", callable, {}):
                say("lost")
    except KeyboardInterrupt:
        say("interrupted")


@pytest.mark.tcp_only
def test_a_ctrl_c_that_comes_while_a_worker_is_forked_ends_the_run_cleanly(spawn):
    harness = spawn(interrupt_an_order)
    assert harness.hear() == "interrupted"
    harness.ends_cleanly()


@pytest.mark.tcp_only
class StartsLate:
    """A job whose worker runs none of the harness's code until its parent is dead."""

    def __reduce__(self):
        code = """if True:
            import os, time
            def outlive(parent=os.getpid()):
                while os.getppid() == parent:
                    time.sleep(0.005)
            os.register_at_fork(after_in_child=outlive)
        """
        return eval, (f"exec({code!r}, {{}}) or callable",)


@pytest.mark.parametrize("job", [callable, StartsLate()], ids=["started", "starting"])
def test_the_death_of_the_workers_parent_ends_them_and_fails_the_run(job):
    workers = []

    def run():
        with forking_workers(), worker("idler", job, {}) as idler:
            workers.append(idler.pid)
            psutil.Process(idler.pid).parent().kill()

    with pytest.raises(RunFailed, match="the workers' parent died"):
        run()
    until(lambda: not is_running(workers[0]))
