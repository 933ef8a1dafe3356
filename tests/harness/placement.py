"""Where queues run, and moving them."""

import contextlib
import errno
import itertools

from harness.rig import CPUS
from harness.server import RpcError, wait_for
from harness.takeover import repeating


def queues(server, name):
    sessions = server.rpc("vhost_get_controllers", name=name)[0]["sessions"]
    return sessions[0]["queues"] if sessions else []


def cores(server, name):
    return [queue["core"] for queue in queues(server, name)]


def other_core(server, name, queue=0):
    return next(cpu for cpu in CPUS if cpu != cores(server, name)[queue])


def try_move(server, name, queue, core):
    """Returns whether it moved. On a loaded machine any request may be too slow for that."""
    try:
        return server.rpc("vhost_controller_move_queue", ctrlr=name, queue=queue, core=core)
    except RpcError as error:
        if error.code != -errno.EBUSY:
            raise
        return False


def move(server, name, queue, core):
    wait_for(lambda: try_move(server, name, queue, core), "the queue to move")


class Shuffler:
    """Sends a disk's queues to and fro. `server` is a function, since the server may change."""

    def __init__(self, server, name, queue_count):
        self._server, self._name = server, name
        self._turns = itertools.cycle(itertools.product(CPUS, range(queue_count)))
        self.moves = 0

    def step(self):
        core, queue = next(self._turns)
        try:
            self.moves += try_move(self._server(), self._name, queue, core)
        except RpcError as error:
            # The ring is stopped, or the server is starting or being taken over.
            if error.code not in (-errno.ENOENT, -errno.ENODEV, -errno.EPERM):
                raise
        except (ConnectionError, FileNotFoundError):
            pass

    def run_beside(self, workload, moves):
        goal = self.moves + moves
        wait_for(lambda: workload.run(20) or self.moves >= goal, f"{moves} moves")


@contextlib.contextmanager
def shuffling(server, name, queue_count):
    shuffler = Shuffler(server, name, queue_count)
    with repeating(shuffler.step):
        yield shuffler
