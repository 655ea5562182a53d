"""Stress that takes too long for `make test`. `make stress` runs it and prints its figures."""

import random
import subprocess
import sys
import textwrap
import time

import pytest
from helpers import environment_with, run_command, run_python

RESIDENT = """
    import torch

    def resident():
        torch.tpu.synchronize()
        return int(open("/proc/self/statm").read().split()[1]) * 4096 >> 20
"""


def test_200_exits_with_work_in_flight():
    script = """
        import os, select, sys, time, torch
        slowest = 0
        for number in range(200):
            reading, writing = os.pipe()
            if not (child := os.fork()):  # Before the device starts, to spare the import.
                torch.tpu.eager_mode = torch.tpu.EagerMode[("STRICT", "FUSED")[number % 2]]
                x = torch.ones(700, 700, device="tpu")
                for turn in range(1 + number % 7):
                    x = (x @ x)[torch.arange(700, device="tpu")].softmax(1)
                    if turn == number % 5:
                        x.cpu() if number % 3 else torch.tpu.Event(enable_timing=True).record()
                os.write(writing, b"!")
                sys.exit()
            os.close(writing)
            os.read(reading, 1)
            start = time.perf_counter()
            assert os.waitpid(child, 0)[1] == 0, number
            slowest = max(slowest, time.perf_counter() - start)
            os.close(reading)
        print(f"the slowest exit took {slowest:.1f} s")
    """
    done = run_python(script, timeout=3000)
    print(done.stdout)
    assert done.stderr == ""


SUMS = """
    import random, torch, warnings
    warnings.filterwarnings("ignore", "a loop keeps compiling")
    torch.tpu.eager_mode = torch.tpu.EagerMode.STRICT
    for size in random.sample(range(1, 301), 300):
        assert torch.arange(size).to("tpu").sum().item() == size * (size - 1) // 2
        print(end=".", flush=True)
    print(torch.tpu.stats()["compiles"])
"""


def test_eight_processes_on_one_cache_are_killed_at_random(tmp_path):
    def start():
        command, variables = [sys.executable, "-c", textwrap.dedent(SUMS)], {"TORCH_TPU_CACHE_DIR": tmp_path}
        return subprocess.Popen(
            command, env=environment_with(variables), stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )

    draws, processes, kills = random.Random(0), [start() for _ in range(8)], 0
    for _ in range(16):
        place = draws.randrange(8)
        processes[place].stdout.read(1)
        time.sleep(draws.random() / 5)
        processes[place].kill()
        assert processes[place].communicate()[1] == b"" and processes[place].returncode in (0, -9)
        kills += processes[place].returncode == -9
        for entry in draws.sample(sorted(tmp_path.glob("*.bin")), 1) + sorted(tmp_path.glob("*.bin"))[::2]:
            entry.unlink(missing_ok=True)  # So that there is always something to compile.
        processes[place] = start()
    assert [(process.communicate()[1], process.returncode) for process in processes] == [(b"", 0)] * 8
    run_python(SUMS, TORCH_TPU_CACHE_DIR=tmp_path)
    assert run_python(SUMS, TORCH_TPU_CACHE_DIR=tmp_path).stdout.endswith(".0\n")
    print(f"{kills} kills")


def test_a_disk_that_fills_up(tmp_path):
    mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t tmpfs -o size=64k none "$0" && exec "$@"']
    if run_command([*mounted, tmp_path, "true"], check=False).returncode:
        pytest.skip("this user cannot mount a small disk in a namespace of its own")
    done = run_command([*mounted, tmp_path, sys.executable, "-c", textwrap.dedent(SUMS)], TORCH_TPU_CACHE_DIR=tmp_path)
    assert done.stderr.count("No space left on device") == 1


def assert_levels_off(script, unit="resident MiB"):
    sizes = [int(size) for size in run_python(RESIDENT + script, timeout=3000).stdout.split()]
    print(f"{unit}: {sizes}")
    assert sizes[-1] - sizes[len(sizes) // 2] < 0.02 * sizes[-1]


def test_50000_steps_over_2000_shapes():
    script = """
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Dropout(), torch.nn.Linear(16, 1))
    optimizer = torch.optim.AdamW(model.to("tpu").parameters())
    for step in range(1, 50_001):
        x = torch.randn(2 + step * 797 % 2000, 8).to("tpu")
        (loss := (model(x) - x[:, :1]).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 5000 == 0:
            assert loss.item() < 0.5
            print(resident())
    """
    assert_levels_off(script)


def test_more_exact_programs_than_the_memory_cache_holds():
    script = """
    torch.tpu.eager_mode = torch.tpu.EagerMode.STRICT
    for size in range(1, 8001):
        assert torch.ones(size).to("tpu").neg().cpu()[-1] == -1
        if size % 1000 == 0:
            print(resident())
    """
    assert_levels_off(script)


def test_large_programs_do_not_use_up_the_memory_mappings():
    script = """
    import warnings
    warnings.filterwarnings("ignore", "a loop keeps compiling")
    for number in range(1, 601):
        x = torch.ones(4, 8).to("tpu")
        for bit in range(10):
            x = x.softmax(number >> bit & 1)
        assert abs(x.mean().item() - 1 / (8 if number >> 9 else 4)) < 1e-6
        if number % 100 == 0:
            print(len(open("/proc/self/maps").readlines()))
    """
    assert_levels_off(script, "mappings")


def test_a_chain_of_a_million_pending_ops():
    script = """
    x = torch.zeros((), dtype=torch.long).to("tpu")
    for step in range(1, 1_000_001):
        x = x + 1
        if step % 100_000 == 0:
            print(int(open("/proc/self/statm").read().split()[1]) * 4096 >> 20)
    assert x.item() == 1_000_000
    """
    assert_levels_off(script)
