"""Run with `python -m` and STEP SIGNAL DATA FLAGS_JSON: a run whose last process signals itself at a step."""

import json
import os
import signal
import sys

import yolo_cuda as yc
from yolo_cuda.engine.training import recorder, run, saver
from yolo_cuda.engine.training.learner import Learner

STEP = Learner.step


def signalling_step(at, number):
    def replacement(self, batches, step_number, learning_rate):
        if step_number == at and self.group.rank == self.group.world_size - 1:
            os.kill(os.getpid(), number)
        return STEP(self, batches, step_number, learning_rate)

    return replacement


def main(at, signal_name, data, flags):
    saver.MAX_SAVING_SHARE = float("inf")  # saves after every epoch, however short
    Learner.step = signalling_step(int(at), getattr(signal, signal_name))
    recorder.plot_history = run.write_report = lambda *_: None  # charts take longer than these runs
    for each in json.loads(flags):
        try:
            yc.train(data, **each)
        except KeyboardInterrupt:
            print("interrupted")
            Learner.step = STEP


if __name__ == "__main__":
    main(*sys.argv[1:])
