import signal

import psutil

from examples.local_cluster import Etcd


def test_no_thread_runs_on_once_a_process_is_paused(tmp_path):
    with Etcd(tmp_path, options={"heartbeat-interval": "20", "election-timeout": "200"}) as etcd:
        threads = psutil.Process(etcd.start().process.pid).threads()
        for _ in range(50):
            etcd.send(signal.SIGSTOP)
            assert {psutil.Process(each.id).status() for each in threads} == {"stopped"}
            etcd.send(signal.SIGCONT)
        etcd.send(signal.SIGKILL)
        etcd.send(signal.SIGSTOP)  # It must not wait for one that is dying.
