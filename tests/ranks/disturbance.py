"""Random sleeps, cuts and reads on one rank at a time. Values must not depend on them, and only counts may."""

import contextlib
import os
import random
import signal
import threading
import time

import torch
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

SEED = os.environ.get("DISTURB_RANKS")
IS_DISTURBED = bool(SEED)


@contextlib.contextmanager
def disturbing(rank, size, case):
    if not SEED or random.Random(f"{SEED} {case}").randrange(size) != rank:
        yield
        return
    draws, is_over, device = random.Random(f"{SEED} {case} {rank}"), threading.Event(), torch.tpu.current_device()
    seconds = []

    def read(optimizer, *_):
        if "late_errors" in str(case):
            return  # Their weights are invalid on purpose, and a read would rightly raise.
        weight = draws.choice(optimizer.param_groups[0]["params"])
        if (x := draws.choice([weight, weight.grad, None, None])) is not None:
            (x.to_local() if isinstance(x, DTensor) else x).detach().cpu()

    def interrupt():
        torch.tpu.set_device(device)
        while not is_over.wait(draws.expovariate(15)):
            if draws.random() < 0.7:
                torch.tpu.current_stream().query()
                continue
            # Around the engine's patience for a whole step, and for half of one.
            seconds.append(draws.choice([0.01, 0.06, 0.4]) * draws.uniform(0.5, 1.5))
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            is_over.wait(seconds[-1])

    signal.signal(signal.SIGUSR1, lambda *_: time.sleep(seconds[-1]))
    (thread := threading.Thread(target=interrupt)).start()
    try:
        with register_optimizer_step_pre_hook(read), register_optimizer_step_post_hook(read):
            yield
    finally:
        is_over.set()
        thread.join()
