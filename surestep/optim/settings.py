"""The optimizers' settings across a resume.

A setting that the user has changed since the checkpoint applies. Any other goes on from where training had taken it, as
the momentum that OneCycleLR cycles does.
"""

import copy
import json
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from .build import Updater
from .schedules import Schedule

# They choose a kernel or count steps, and say nothing of what is trained.
_INCIDENTAL = {"fused", "foreach", "capturable", "verbose", "last_epoch", "param_names"}


def _is_plain(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(isinstance(key, int | str) and _is_plain(each) for key, each in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | None)


def _plain(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those that JSON can hold, as it gives them back."""
    return json.loads(json.dumps({key: value for key, value in settings.items() if _is_plain(value)}))


def _has_fresh_scheduler_of_its_own(updater: Updater) -> bool:
    return not isinstance(updater.scheduler, Schedule) and getattr(updater.scheduler, "last_epoch", None) == 0


class OptimizerSettings:
    """Owns the settings as this launch found them. `given` is the Trainer's `optimizers`."""

    def __init__(self, updaters: Sequence[Updater], given: Any, scheduled: Collection[str]) -> None:
        self.updaters = updaters
        self.scheduled = scheduled  # The `schedules` option sets these anew in every step.
        self._fresh = {
            updater.name: copy.deepcopy(updater.scheduler.state_dict())
            for updater in updaters
            if _has_fresh_scheduler_of_its_own(updater)
        }
        self.described: dict[str, Any] = {}  # What the user set here, and not through the options.
        for updater in updaters if given else ():
            own = given[updater.name] if isinstance(given, Mapping) else given
            self.described |= self._describe(updater, own)

    def _describe(self, updater: Updater, own: Any) -> dict[str, Any]:
        title = f"optimizer {updater.name}".strip()
        if isinstance(own, Mapping):
            return {title: _plain(own)}
        # One that an earlier Trainer has stepped no longer shows what the user had set.
        if not isinstance(updater.scheduler, Schedule) and updater.name not in self._fresh:
            return {}
        parts = {f"{title}, group {index}": group for index, group in enumerate(updater.settings)}
        if isinstance(updater.scheduler, Schedule):  # It has set the first step's rate already.
            peaks = zip(parts.items(), updater.scheduler.base_lrs, strict=True)
            parts = {part: {**group, "lr": peak} for (part, group), peak in peaks}
        elif fresh := self._fresh.get(updater.name):
            inner = {f"part {index}": each for index, each in enumerate(fresh.get("_schedulers", []))}
            parts[f"{title}, schedule"] = {"class": type(updater.scheduler).__name__, **fresh, **inner}
        return {
            f"{part}: {key}": value
            for part, settings in parts.items()
            for key, value in _plain(settings).items()
            if key not in _INCIDENTAL and (not key.startswith("_") or key in ("_milestones", "_schedule_phases"))
        }

    def _groups(self) -> list[tuple[Updater, dict[str, Any], dict[str, Any]]]:
        return [
            (updater, group, settings)
            for updater in self.updaters
            for group, settings in zip(updater.optimizer.param_groups, updater.settings, strict=True)
        ]

    def state_dict(self) -> dict[str, Any]:
        """For each group, the first and the present value of each setting that has moved."""
        moved = []
        for updater, group, settings in self._groups():
            first, now = _plain(settings), _plain({key: group[key] for key in group if key != "params"})
            if isinstance(updater.scheduler, Schedule):
                now.pop("lr", None)
            keys = [key for key in now if now[key] != first.get(key) and f"optimizer.{key}" not in self.scheduled]
            moved.append({key: [first.get(key), now[key]] for key in keys})
        return {"moved_settings": moved}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The groups hold this launch's settings, and the schedulers the checkpoint's state."""
        groups, moved = self._groups(), state.get("moved_settings", [])
        for (_, group, settings), noted in zip(groups, moved if len(moved) == len(groups) else [], strict=False):
            for key, (first, now) in noted.items():
                if _plain(settings).get(key) == first:
                    group[key] = tuple(now) if isinstance(settings.get(key), tuple) else now
        for updater in self.updaters:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # torch's schedulers warn of any call but the one after an update.
                if self._schedule_has_changed(updater, state.get("objects", {})):
                    self._replay(updater, state["step"])
                elif getattr(updater.scheduler, "cycle_momentum", False):
                    updater.scheduler.get_lr()  # It sets the momentum too, which older checkpoints did not note.

    def _schedule_has_changed(self, updater: Updater, saved: Mapping[str, Any]) -> bool:
        title = f"optimizer {updater.name}".strip()
        return updater.name in self._fresh and any(
            saved.get(key, value) != value for key, value in self.described.items() if key.startswith(f"{title}, ")
        )

    def _replay(self, updater: Updater, steps: int) -> None:
        """A scheduler's state holds its rates and its length too, and would overrule the new ones."""
        updater.scheduler.load_state_dict(copy.deepcopy(self._fresh[updater.name]))
        for group, settings in zip(updater.optimizer.param_groups, updater.settings, strict=True):
            group["lr"] = settings["lr"]
        for _ in range(steps):
            updater.scheduler.step()
