"""Times a step with `bitwise` beside a default one, on one process and on two. The two sides take turns."""

import argparse
import multiprocessing
import os
import resource
import statistics
import tempfile
from pathlib import Path

from relay import race

from surestep.backend.process_group import find_free_port

ROOT = Path(__file__).resolve().parents[1]


def works(data):
    """By name: the flags, the steps, and the steps in a lap."""

    def config(name, file):
        return ["--config", ROOT / f"configs/{name}.yaml", "--train_data", data / file]

    shakespeare = [*config("shakespeare", "tinyshakespeare.txt"), "--dropout", 0.1]
    lora = [*config("gsm8k_lora", "gsm8k/train.jsonl"), "--global_batch_size", 4, "--batch_size", 2]
    return {
        "Shakespeare, 2 micro-batches of 6": (shakespeare, 124, 4),
        "Shakespeare, 6 micro-batches of 2": ([*shakespeare, "--batch_size", 2], 124, 4),
        "distilgpt2 with LoRA, 2 micro-batches of 2": ([*lora, "--eval_on_start", "false"], 7, 1),
        "all of MiniLM, 2 micro-batches of 32": (
            [*config("banking77", "banking77/train.csv"), "--global_batch_size", 64],
            18,
            2,
        ),
    }


def _rank(rank, world, port, flags, clock):
    if world > 1:
        os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(world)}
        os.environ |= {"LOCAL_WORLD_SIZE": str(world), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    from surestep import Callback
    from surestep.cli.build import build_trainer
    from surestep.cli.flags import parse

    class Laps(Callback):
        def on_step_end(self, trainer):
            if (step := trainer.train_state["step"]) % lap == 0:
                trainer.run.ranks.gather(None)
                tell and tell(step)
                trainer.run.ranks.gather(None)  # No rank starts the next lap early.
            if step == steps:
                self.peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
                trainer.stop()

    tell, steps, lap = clock
    laps = Laps()
    trainer = build_trainer(parse(list(map(str, flags))), lambda _: [laps])
    assert trainer.accelerator.num_processes == world
    trainer.train()
    return laps.peak


def side(baton, world, flags, steps, lap):
    """Milliseconds for a step, and rank 0's peak memory in MiB."""
    with tempfile.TemporaryDirectory() as folder:
        flags = [*flags, "--work_dir", folder, "--max_steps", 2 * steps, "--log_to", "none", "--progress", "none"]
        flags += ["--eval_strategy", "none", "--save_strategy", "none", "--monitor", "train/loss"]
        port, context = find_free_port(), multiprocessing.get_context("spawn")
        others = [
            context.Process(target=_rank, args=(n, world, port, flags, (None, steps, lap))) for n in range(1, world)
        ]
        for other in others:
            other.start()
        peak = _rank(0, world, port, flags, (baton.clock(steps, lap), steps, lap))
        for other in others:
            other.join()
    return 1e3 * baton.seconds / (steps - lap), peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds tinyshakespeare.txt, gsm8k/ and banking77/")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="a part of a row's name")
    given = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    print(
        "| Work | Processes | A default step | With `bitwise` | Its rounds | Peak memory |\n|---|---|---|---|---|---|"
    )
    for title, (flags, steps, lap) in works(given.data).items():
        for world in (1, 2) if given.only in title else ():
            sides = {mode: (world, [*flags, "--bitwise", mode], steps, lap) for mode in (False, True)}
            rounds = [race(side, sides) for _ in range(given.rounds)]
            ratios = [each[True][0] / each[False][0] for each in rounds]
            usual = statistics.median(each[False][0] for each in rounds)
            more = statistics.median(each[True][1] - each[False][1] for each in rounds)
            cells = [title, world, f"{usual:,.0f} ms", f"**{statistics.median(ratios):.2f}x**"]
            cells += [f"{min(ratios):.2f} to {max(ratios):.2f}", f"{more:+,.0f} MiB"]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
