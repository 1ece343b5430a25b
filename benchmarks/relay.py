"""Times several sides in one run. Each has a process of its own, and they take turns in short laps.

A shared machine's speed drifts by tens of percent within a minute. Whole runs, one after the other, would measure that.
"""

import multiprocessing
import os
import time

# A side's threads spin for some milliseconds before they sleep, which must not slow the next side.
REST = 0.03


class Baton:
    """A side's clock. It runs from the first `lap()` to `stop()`, and only while all other sides wait."""

    def __init__(self, link):
        self.link, self.laps, self.began = link, [], None

    @property
    def seconds(self):
        return sum(self.laps)

    def _wait(self, is_done):
        import torch

        if torch.cuda.is_available():
            torch.cuda.synchronize()
        if self.began is not None:
            self.laps.append(time.perf_counter() - self.began)
        self.link.send(is_done)
        self.link.recv()
        self.began = time.perf_counter()

    def lap(self):
        self._wait(False)

    def clock(self, steps, lap):
        """A function to call with each step's number as it begins. The first lap warms up, and is not timed."""

        def tell(step):
            if step == steps:
                self.stop()
            elif step % lap == 0:
                self.lap()

        return tell

    def stop(self):
        """Returns once every side has stopped, so that none saves or exports while another is timed."""
        self._wait(True)


def _side(link, work, arguments):
    os.dup2(2, 1)  # Only the table goes to standard output.
    link.send(work(Baton(link), *arguments))


def race(work, sides, start_method="spawn"):
    """Run `work(baton, *arguments)` for each of `sides`, a mapping from a name to arguments. Returns their results."""
    context, links, processes = multiprocessing.get_context(start_method), {}, []
    try:
        for name, arguments in sides.items():
            links[name], theirs = context.Pipe()
            processes.append(context.Process(target=_side, args=(theirs, work, arguments)))
            processes[-1].start()
            theirs.close()
        running = [link for link in links.values() if not link.recv()]
        while running:
            for link in list(running):
                time.sleep(REST)
                link.send(None)
                if link.recv():
                    running.remove(link)
        for link in links.values():
            link.send(None)
        results = {name: link.recv() for name, link in links.items()}
        for process in processes:
            process.join(30)
        return results
    except EOFError:
        raise SystemExit("A side has failed: see its error above.") from None
    finally:
        for process in processes:
            process.kill()
            process.join()
