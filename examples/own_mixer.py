"""Train a new recurrent layer in a hybrid, kill the run, and resume it to the same weights."""

import multiprocessing
import os
import signal
import sys
from pathlib import Path

import torch

import fastweight
from fastweight.nn import register_mixer
from fastweight.testing import check_mixer


class GatedAverage(torch.nn.Module):
    """Each channel keeps a running average, and each token chooses how far to move it."""

    def __init__(self, d_model):
        super().__init__()
        self.value, self.gate, self.out = (torch.nn.Linear(d_model, d_model) for _ in range(3))

    def forward(self, x, state, resets):
        values, gates = self.value(x).float(), self.gate(x).float().sigmoid()
        state = torch.zeros_like(values[:, 0]) if state is None else state
        averages = []
        for t in range(x.shape[1]):
            state = torch.where(resets[:, t, None], 0, state).lerp(values[:, t], gates[:, t])
            averages.append(state)
        return self.out(torch.stack(averages, dim=1)), state


register_mixer("average", GatedAverage)


def train(corpus, out, *callbacks):
    settings = {"mixer": "delta,average", "steps": 60, "checkpoint_every": 10}
    return fastweight.train(corpus, out, callbacks=callbacks, **settings).run


def die_at_step_25(record):
    if record["step"] == 25:
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    corpus, folder = sys.argv[1], Path(sys.argv[2])
    check_mixer("average")
    arguments = (corpus, folder / "killed", die_at_step_25)
    doomed = multiprocessing.get_context("spawn").Process(target=train, args=arguments)
    doomed.start()
    doomed.join()
    assert doomed.exitcode == -signal.SIGKILL, "Give a new folder."
    runs = train(corpus, folder / "killed"), train(corpus, folder / "undisturbed")
    resumed, undisturbed = ((run / "best/model.safetensors").read_bytes() for run in runs)
    assert resumed == undisturbed
    print("Killed at step 25, and resumed to the same weights.")
