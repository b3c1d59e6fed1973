"""This is the worker process that `isolation` starts to run the kernels."""

import faulthandler
import mmap
import os
import pickle
import struct
import time
import traceback
import warnings
from multiprocessing.connection import Connection

from workbench.experiment import torch_settings
from workbench.experiment.measure import HARNESS
from workbench.processes import die_with


class Heartbeat:
    """Shared memory that tells the parent what the worker is running, and since when.

    A message for each phase would wake the parent in the middle of the timing.
    """

    _LAYOUT = struct.Struct("dq")

    def __init__(self, descriptor: int, *, create: bool = False) -> None:
        if create:
            os.write(descriptor, self._LAYOUT.pack(0.0, HARNESS))
        self._memory = mmap.mmap(descriptor, self._LAYOUT.size)

    def beat(self, phase: int) -> None:
        self._memory[:] = self._LAYOUT.pack(time.monotonic(), phase)

    def read(self) -> tuple[int, float]:
        since, phase = self._LAYOUT.unpack(self._memory[:])
        return phase, since


def serve(pipe: int, heartbeat_file: int, parent: int) -> None:
    die_with(parent)
    faulthandler.enable(all_threads=False)
    connection, heartbeat = Connection(pipe), Heartbeat(heartbeat_file)
    os.set_inheritable(pipe, False)
    try:
        measurer, settings = pickle.loads(connection.recv())
        connection.send((None, []))
        while True:
            task, losses = connection.recv()
            with warnings.catch_warnings(record=True) as caught, torch_settings.applied(settings):
                try:
                    answer: object = measurer.measure(pickle.loads(task), losses, heartbeat.beat)
                except KeyboardInterrupt:
                    answer = KeyboardInterrupt()
            connection.send((answer, list(dict.fromkeys(str(w.message) for w in caught))))
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # An orderly exit would wait for whatever threads the kernels have left.
