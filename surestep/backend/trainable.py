"""Which parameters train. It follows `requires_grad` and `unfreeze` through the run, and across a resume.

Which modules are in training mode, and frozen layers whose running statistics would still move.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn import Parameter

from ..config import Config
from ..errors import SurestepError
from ..messages import WrappedLogger, some
from ..optim.build import build_updaters
from ..optim.param_groups import Joining, added_by_user, join, planned, take_back
from ..optim.parameters import Freezing, Replaced, named_parameters
from ..optim.schedules import RunLength
from ..optim.user import with_replaced
from ..storage.tensors import count_parameters, plain_name
from .model import UserModel

log = WrappedLogger(__name__)


def frozen_with_statistics(model: nn.Module, trained: Collection[nn.Parameter]) -> dict[str, nn.Module]:
    """By name. A layer without parameters is frozen if the module around it is."""

    def found(name: str, module: nn.Module, is_frozen: bool) -> Iterator[tuple[str, nn.Module]]:
        if parameters := list(module.parameters()):
            is_frozen = not any(each in trained for each in parameters)
        if is_frozen and getattr(module, "track_running_stats", False):
            yield plain_name(name), module
        for child_name, child in module.named_children():
            yield from found(f"{name}.{child_name}".lstrip("."), child, is_frozen)

    return dict(found("", model, False))


def still_moving(layers: dict[str, nn.Module]) -> str:
    """Empty if all are in eval mode."""
    if not (names := [name for name, layer in layers.items() if layer.training]):
        return ""
    return f"the running statistics of frozen {some(names)} still move; freeze_statistics stops them"


class ModuleModes:
    """Owns the modes that the run sets, and the record of those that hooks have set."""

    def __init__(self, model: UserModel) -> None:
        self.model = model
        self.is_overridden = False  # Whether a train() of the model's own keeps a part in eval mode.
        self._named = {plain_name(name): module for name, module in model.whole.named_modules()}
        self._companions = [each for companion in model.companions.values() for each in companion.modules()]
        self._resting: list[nn.Module] = []  # Layers that freeze_statistics has put in eval mode.
        self._at_start: dict[str, bool] | None = None
        self._moved: dict[str, bool] = {}

    def enter(self) -> None:
        """In a model that arrives in training mode, a part that the user has put in eval mode stays so."""
        module, is_training = self.model.module, self.model.format.is_in_training_mode()
        stay = {each for each in module.modules() if is_training and not each.training}
        module.train()
        self.is_overridden = is_training and any(not each.training and each not in stay for each in module.modules())
        for each in stay:
            each.training = False

    def after_start(self) -> None:
        self._at_start = {name: module.training for name, module in self._named.items()}
        for name, mode in self._moved.items():
            self._named[name].training = mode

    def leave(self) -> None:
        self.rest([])
        self._moved = self.state_dict()
        self._at_start = None

    def rest(self, frozen: Collection[nn.Module]) -> None:
        layers = [layer for layer in frozen if layer.training or layer in self._resting]
        for layer in (*self._resting, *layers):
            layer.train(layer not in layers)
        self._resting = layers

    def keep(self) -> None:
        """A hook may have called train()."""
        for module in (*self._resting, *self._companions):
            if module.training:
                module.eval()

    def state_dict(self) -> dict[str, bool]:
        for name, first in (self._at_start or {}).items():
            mode = self._named[name].training or self._named[name] in self._resting
            if mode != first or name in self._moved:
                self._moved[name] = mode
        return dict(self._moved)

    def load_state_dict(self, state: Mapping[str, bool]) -> None:
        for name in self._moved.keys() - state.keys():  # A hook of this process has changed it since.
            self._named[name].training = not self._moved[name]
        self._moved = {name: mode for name, mode in state.items() if name in self._named}


class TrainableParameters:
    """Owns the optimizers, the set of trained parameters, and its history."""

    def __init__(
        self,
        model: UserModel,
        config: Config,
        freezing: Freezing,
        optimizers: Any,
        length: RunLength,
        device: torch.device,
        replaced: Replaced,
    ) -> None:
        freezing.follow(replaced)
        optimizers = with_replaced(optimizers, replaced)
        self.model = model
        self.config = config
        self.freezing = freezing
        self.updaters = build_updaters(model.whole, config, optimizers, length, device)
        self.named = named_parameters(model.whole)
        self.names: dict[Any, str] = {parameter: name for name, parameter in self.named.items()}
        self.of_loss = set(self.named.values()).difference(model.module.parameters())
        self.refusal = ""  # Why the back end cannot follow a change.
        self.listeners: list[Callable[[], None]] = []  # They are called after one.
        self._freeze_unheld()
        self._all = list(self.named.values())
        self._flags = [each.requires_grad for each in self._all]  # As last seen.
        self.now = self.at_first = {each for each in self._all if each.requires_grad}
        self.ever = set(self.now)
        self.kept = self.now | freezing.only_late  # What a checkpoint holds even where it leaves frozen weights out.
        model.format.trained = {self.names[each] for each in self.kept}
        self._moved: set[Parameter] = set()  # Those whose flag the user's code has changed.
        self._restored: dict[Parameter, bool] = {}
        self._joinings: list[Joining] = []
        self._has_run = False
        self._is_stale = False  # Whether something has changed that the optimizers and listeners have not followed.
        self._told = {frozenset(self.now)}
        self.modes = ModuleModes(model)
        self._check_late()

    def held(self) -> set[Parameter]:
        return {parameter for updater in self.updaters for parameter in updater.parameters}

    def count_in_model(self, trained_only: bool) -> int:
        return count_parameters((self.now if trained_only else self.names.keys()) - self.of_loss)

    def _freeze_unheld(self) -> None:
        held = self.held()
        unheld = {name: each for name, each in self.named.items() if each.requires_grad and each not in held}
        self.freezing.freeze(unheld.values())
        if names := [name for name, each in unheld.items() if each in self.of_loss]:
            log.warning(f"No optimizer holds {some(names)}, so that is not trained. Add it to one, or freeze it.")

    def _without_optimizer(self, parameters: Iterable[Parameter]) -> tuple[list[Joining], list[str]]:
        """How those that no optimizer holds yet would join one, and the names of those that none takes."""
        new = set(parameters) - self.held()
        names = [name for name, each in self.named.items() if each in new]
        joinings = planned(self.updaters, self.named, names) if names else []
        taken = {name for each in joinings for name in each["names"]}
        return joinings, [name for name in names if name not in taken]

    def _check_late(self) -> None:
        self._refuse_base(self.freezing.late)
        if left := self._without_optimizer(self.freezing.late)[1]:
            raise SurestepError(f"unfreeze names {some(left)}, which no optimizer would take. Give that to one.")

    def _refuse_base(self, parameters: Iterable[Parameter]) -> None:
        base = [self.names[each] for each in parameters if each not in self.kept and each not in self.of_loss]
        if base and not self.model.format.saves_frozen:
            raise SurestepError(
                f"{some(sorted(base))} cannot start to train during the run: checkpoints and exports of an adapter "
                "hold only what trained from the start. Name it in the adapter's modules_to_save."
            )

    # During the run

    @contextmanager
    def training(self) -> Iterator[None]:
        """The model has the run's flags inside this, and gets its own back."""
        with self.freezing.applied():
            try:
                self._is_stale = True
                self.modes.enter()
                yield
            finally:
                self._has_run = True
                self._flags = [each.requires_grad for each in self._all]
                self.modes.leave()

    def _note(self) -> None:
        """See what the user's code has done."""
        flags = [each.requires_grad for each in self._all]
        if flags != self._flags:
            changed = [each for each, old, new in zip(self._all, self._flags, flags, strict=True) if old != new]
            if self.refusal:
                raise SurestepError(
                    f"requires_grad of {some([self.names[p] for p in changed])} changed. {self.refusal}"
                )
            self._refuse_base(each for each in changed if each.requires_grad)
            self._moved.update(changed)
            self._flags, self._is_stale = flags, True
        for updater in self.updaters:
            if len(updater.optimizer.param_groups) > len(updater.settings):
                if self.refusal:
                    raise SurestepError(f"add_param_group was called. {self.refusal}")
                self._joinings += added_by_user(updater, self.names)
                self._is_stale = True

    def _set(self, flags: Mapping[Parameter, bool]) -> None:
        for parameter, flag in flags.items():
            parameter.requires_grad_(flag)
        self._flags, self._is_stale = [each.requires_grad for each in self._all], True

    def _turn(self, done: int) -> None:
        if turned := self.freezing.move_to(done):
            self._moved.difference_update(turned)
            self._set({})

    def after_start(self, done: int) -> None:
        """on_train_start runs at every launch. What later hooks had done before the checkpoint wins over it."""
        self._note()
        self._set(self._restored)
        self._restored = {}
        self.modes.after_start()
        self._turn(done)
        self._follow(done, joins=False)
        moving = [name for name, layer in frozen_with_statistics(self.model.module, ()).items() if layer.training]
        self.model.format.warn_of_left_out(moving)

    def follow(self, done: int) -> None:
        """Before the forward passes of the step after `done`, and after them, since they may set flags too."""
        self._note()
        self._turn(done)
        if self._is_stale:
            self._follow(done)
        self.modes.keep()

    def _follow(self, done: int, joins: bool = True) -> None:
        """Without `joins`, new parameters wait for the step, by which a hook may have given them a group."""
        if joins:
            joinings, left = self._without_optimizer(each for each in self._all if each.requires_grad)
            self._join(joinings)
            self._warn_of(joinings, left)
            self._set({self.named[name]: False for name in left})
            self._is_stale = False
        self.now = {each for each in self.held() if each.requires_grad}
        self.ever |= self.now
        frozen = frozen_with_statistics(self.model.module, self.now)
        if self.config.freeze_statistics:
            self.modes.rest(frozen.values())
        if frozenset(self.now) not in self._told:
            self._told.add(frozenset(self.now))
            count, total = count_parameters(self.now), count_parameters(self._all)
            moving = still_moving(frozen)
            log.info(f"From step {done + 1}, {count:,} of {total:,} parameters train{'; ' if moving else ''}{moving}.")
        for listener in self.listeners:
            listener()

    def _join(self, joinings: Iterable[Joining]) -> None:
        for each in joinings:
            updater = next((updater for updater in self.updaters if updater.name == each["optimizer"]), None)
            held = self.held()
            # After a resume with other options, some may have had their optimizer from the start.
            named = {name: self.named[name] for name in each["names"] if name in self.named}
            if updater and (named := {name: found for name, found in named.items() if found not in held}):
                join(updater, self.model.whole, named, each.get("group"))
            self._joinings.append(each)

    def _warn_of(self, joinings: Sequence[Joining], left: list[str]) -> None:
        if joinings and self.updaters[0].is_users and len(self.updaters) == 1:
            log.warning(
                f"{some(joinings[0]['names'])} now trains, but your optimizer did not hold it. It has joined the first "
                "group, with that group's settings. For others, give it to the optimizer from the start."
            )
        if left and frozenset(self.named[name] for name in left) not in self._told:
            self._told.add(frozenset(self.named[name] for name in left))
            log.warning(
                f"requires_grad was set for {some(left)}, but no optimizer holds that, so it stays frozen. Give it to "
                "one from the start."
            )

    # Checkpoints

    def is_saved(self, tensor: Any, frozen: bool) -> bool:
        """`frozen` says whether the model's frozen weights are. A loss's never are: they come with the program."""
        if not isinstance(tensor, Parameter) or tensor in self.kept or tensor in self.ever:
            return True
        return frozen and tensor not in self.of_loss

    def state_dict(self) -> dict[str, Any]:
        with self.freezing.applied():
            self._note()
        return {
            "ever": [name for name, each in self.named.items() if each in self.ever and each not in self.at_first],
            "moved": {
                self.names[each]: flag for each, flag in zip(self._all, self._flags, strict=True) if each in self._moved
            },
            "joinings": list(self._joinings),
            "modes": self.modes.state_dict(),
        }

    def take_back_since(self, state: Mapping[str, Any]) -> None:
        """For a replay, which goes back to before parameters have joined their optimizer."""
        while len(self._joinings) > len(state.get("joinings", [])):
            last = self._joinings.pop()
            updater = next(each for each in self.updaters if each.name == last["optimizer"])
            take_back(updater, {self.named[name] for name in last["names"]} - self.at_first)

    def load_state_dict(self, state: Mapping[str, Any], done: int) -> None:
        """Before the optimizers' state is loaded, which needs their groups as they were."""
        joinings, known = state.get("joinings", []), len(self._joinings)
        if joinings[:known] != self._joinings:
            raise SurestepError(
                "Parameters have joined this Trainer's optimizer since the checkpoint. Make a new Trainer, with a new "
                "optimizer if it is your own, to go back there."
            )
        moved = {self.named[name]: flag for name, flag in state.get("moved", {}).items() if name in self.named}
        if self.refusal and (joinings or any(each.requires_grad != flag for each, flag in moved.items())):
            raise SurestepError(f"This run has changed which parameters train. {self.refusal}")
        self._join(joinings[known:])
        since = {
            each: not flag for each, flag in zip(self._all, self._flags, strict=True) if each.requires_grad != flag
        }
        self._note()
        # What the program has changed between two train() calls is new. Before the first, it is done at every launch.
        moved = moved | since if self._has_run else since | moved
        # What a hook of this process has changed since the checkpoint goes back.
        self._set({each: each in self.at_first for each in self._moved})
        self.freezing.forget_turns()
        self._turn(done - 1)
        self._set(moved)
        self.modes.load_state_dict(state.get("modes", {}))
        self._moved, self._restored = set(moved), moved
        self.ever = self.at_first | self.held().intersection(map(self.named.get, state.get("ever", [])))


BuildTrainable = Callable[[Replaced], TrainableParameters]
