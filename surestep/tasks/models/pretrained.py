"""The model that `--model` names: loading it, making room for new tokens, and giving it its adapter."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from ...errors import SurestepError
from ...messages import WrappedLogger, some
from ...storage.model_format import AdapterWithBase, MergedAdapter
from ...storage.tensors import full_shape
from ..context import TaskContext
from . import hub, lora
from .hub import can_be_hollow, four_bit_arguments, keep_packing, whole_on_first_rank
from .lora import BASE, SavedAdapter

log = WrappedLogger(__name__)


def rows_of(model: Any) -> int:
    return full_shape(model.get_input_embeddings().weight)[0]


def _is_older(package: str, *than: int) -> bool:
    return tuple(map(int, metadata.version(package).split(".")[: len(than)])) < than


class ModelLoader:
    """Owns where the base, the tokenizer and the adapter's settings come from."""

    def __init__(
        self, name: str | None, model_kwargs: dict[str, Any] | None, given: dict[str, Any], quantize: str | None
    ) -> None:
        """`given` are the user's LoRA settings. Without any name, `name` stays None."""
        self.context = context = TaskContext.current()
        self.given, self.quantize, self.model_kwargs = given, quantize, model_kwargs
        self.is_current = context.is_current
        self.base_differs: list[str] = []  # How, from the model that an export of the adapter alone would load.
        self._own_rows = 0  # Of an embedding that the adapter brings.
        self._as_model = SavedAdapter.named(name, model_kwargs) if name else None
        self._as_weights = SavedAdapter.at(context.scored or context.config.init_from, "r" in given)
        if not (context.scored or self.is_current):
            self._as_weights = None  # The first release took only the weights from init_from.
        self.adapter = adapter = self._as_weights or self._as_model

        own = adapter.settings if adapter else {}
        insists = bool(context.scored) or not self._as_weights
        self.settings = lora.with_adapters_own(given, own, str(adapter.folder), insists) if adapter else given
        self.name: Any = name or own.get(BASE) or (adapter and adapter.holds_base and str(adapter.folder))
        self.base: Any = self.name  # The name by which others find it. None if it has none.
        self._folder: Path | None = None  # Of an adapter that holds the base.
        if self._as_model:
            self._take_base_of(self._as_model)
        elif adapter and (not name or not own.get(BASE) or Path(name).resolve() == Path(own[BASE]).resolve()):
            self._take_base_of(adapter)
        elif adapter and adapter.holds_base:
            log.warning(f"{adapter.folder} holds a base of its own, but the adapter is put on {name}.")
        if (start := context.config.init_from) and self.is_current and not SavedAdapter.at(start, "r" in given):
            self.base = None if Path(start).is_dir() else self.base  # A file or URL may hold just an adapter.
            self.base_differs.append("weights from init_from")
        if "r" not in self.settings:
            self._refuse_without_lora()

    @staticmethod
    def of_options(
        name: str | None, model_kwargs: Any, lora_options: Sequence[Any], lora_args: Any, quantize: str | None
    ) -> "ModelLoader":
        """`lora_options` are the rank, alpha, dropout and targets."""
        hub.quiet_libraries()
        given = lora.given_settings(lora_options, lora_args)
        return ModelLoader(name, hub.loader_arguments(model_kwargs), given, quantize)

    def _take_base_of(self, adapter: SavedAdapter) -> None:
        own = adapter.settings
        if adapter.holds_base and not (self.quantize and own.get(BASE)):  # Quantized a second time, it would differ.
            self._folder, self.base = adapter.folder, own.get(BASE)
            self.base_differs.append(f"the base in {adapter.folder}")
        elif own.get(BASE):
            self.name = self.base = own[BASE]
        elif adapter is self._as_model or not self.name or (adapter.is_checkpoint and not self.context.scored):
            raise SurestepError(
                f"{adapter.folder} is an adapter that names no base. Give an export of its run as --model, such as "
                "final/. Or give the base as --model, and an adapter's folder as --init_from."
            )
        if adapter is self._as_model or adapter.holds_base:
            others = hub.for_another_model(self.model_kwargs)
            self.model_kwargs = others | ({"revision": own["revision"]} if own.get("revision") else {})

    def _refuse_without_lora(self) -> None:
        if self.quantize:
            raise SurestepError("quantize is 4bit, and such weights cannot train. Give --lora_rank, as in QLoRA.")
        if self.given:
            names = ", ".join(dict.fromkeys(lora.OPTIONS.get(name, "lora_args") for name in self.given))
            log.warning(f"{names}: not used without lora_rank, so the whole model trains.")

    @property
    def has_lora(self) -> bool:
        return "r" in self.settings

    def _place_of(self, file: str) -> str | None:
        """Where an adapter has brought it."""
        places = (each.place_of(file) for each in (self._as_weights, self._as_model) if each)
        return next((str(place) for place in places if place), None)

    def tokenizer(self, **more: Any) -> Any:
        if not self.name:
            raise SurestepError("model is required: give --model, or set it in the config.")
        return hub.load_tokenizer(self._place_of("tokenizer_config.json") or self.name, self.model_kwargs, **more)

    @property
    def is_the_result(self) -> bool:
        """Whether the model is scored or used as it is loaded, with no run's weights put into it."""
        return self.context.is_eval and not (self.context.scored or self.context.stored)

    @property
    def is_an_adapter(self) -> bool:
        return self._as_model is not None

    @contextmanager
    def _base_place(self) -> Iterator[str]:
        """Given a folder that holds both, transformers would put the adapter in by itself."""
        if not self._folder:
            yield self.name
            return
        with tempfile.TemporaryDirectory() as folder:
            for path in self._folder.iterdir():
                if not path.name.startswith("adapter_"):
                    Path(folder, path.name).symlink_to(path.resolve())
            yield folder

    def config(self) -> Any:
        from transformers import AutoConfig

        return hub.pretrained(
            AutoConfig, self._place_of("config.json") or self.name, **hub.where_from(self.model_kwargs)
        )

    def load(self, loader: Any, heads: Sequence[str] = (), **more: Any) -> Any:
        """`heads` name the layers that may be new, and so cannot be quantized."""
        if self.has_lora and self.is_current and self.context.config.mixed_precision != "no":
            more["dtype"] = "auto"  # A frozen base gains nothing from more bits than it is stored in.
        if self.quantize:
            more |= four_bit_arguments(self.context, heads)
        model_kwargs = self.model_kwargs
        if self.context.zero_stage == 3 and _is_older("transformers", 5):
            # It would take each shard for a weight of another size, and start the whole model from random values.
            model_kwargs = (model_kwargs or {}) | {"ignore_mismatched_sizes": False}
        is_replaced = self.context.is_eval and not self.is_the_result  # So a new head is nothing to report.
        with self._base_place() as place, hub.without_reports() if is_replaced else nullcontext():
            load = partial(hub.load_model, loader, place, model_kwargs, **more)
            ranks = self.context.sharing
            if ranks and can_be_hollow(self.config(), self.model_kwargs):
                model, self._fresh = whole_on_first_rank(load, ranks)
            else:
                model, self._fresh = load()
        start = self.context.config.init_from
        if self._fresh and self.context.predicts and self.is_the_result and not (self.adapter or start):
            raise SurestepError(
                f"{self.name} has no trained {some(sorted(self._fresh))}, so it would predict at random. Give the "
                "work_dir of a run, or an export such as best/ as --model."
            )
        if place != self.base and self.has_lora:  # peft writes this into the adapter.
            model.name_or_path = model.config.name_or_path = self.base or ""
        if getattr(model, "is_quantized", False):
            if not self.has_lora and self.is_current and not self.context.is_eval:
                raise SurestepError(f"{self.name} is quantized, and such weights cannot train. Give --lora_rank.")
            keep_packing(model)
        return model

    def make_room(self, model: Any, tokenizer: Any, needed: int) -> list[int]:
        """Resize the embedding, and return the new tokens. Under LoRA only if the data has `needed` more tokens."""
        rows, known = rows_of(model), 0
        if self.adapter:
            self._own_rows = self.adapter.embedding_rows(next(iter(lora.token_layers(model))))
            known = max(self._own_rows, max(self.adapter.trained_tokens, default=-1) + 1)
            if known > max(rows, len(tokenizer)) and known > self._own_rows:
                raise SurestepError(
                    f"{self.adapter.folder} has {known:,} tokens, and the tokenizer {len(tokenizer):,}. Give the "
                    "add_tokens and chat_template of its run, or one of that run's exports."
                )
        wanted = len(tokenizer) if not self.has_lora or max(needed, known) > rows else rows
        if (size := self.context.settle("embedding rows", max(rows, wanted, known), rows)) > rows:
            model.resize_token_embeddings(size)
            log.info(
                f"The tokenizer has {len(tokenizer):,} tokens, so the embedding grows from {rows:,} rows to {size:,}."
            )
            self.base_differs.append("a larger embedding")
        elif needed > rows:
            raise SurestepError(
                f"The data has token {needed - 1}, but this run's embedding has {rows:,} rows. Give another work_dir."
            )
        return list(range(max(rows, known), size))

    def _what_else_trains(self, model: Any, new: Sequence[int], ends: Sequence[int]) -> tuple[list[str], list[int]]:
        """The modules that train whole, and the tokens whose rows do."""
        whole = sorted({name.rpartition(".")[0] for name in self._fresh})
        if self.is_current:  # peft trains these itself, and cannot load an adapter that also names their parts.
            whole = [name for name in whole if not name.startswith(("classifier.", "score."))]
        tokens = [] if self.context.is_eval or self._own_rows else sorted({*new, *ends})
        if self.adapter and (theirs := self.adapter.trained_tokens):
            if left := sorted(set(tokens).intersection(new) - theirs):
                log.warning(
                    f"The adapter has trained tokens of its own, so the rows of {left} do not train. Merge it first."
                )
            tokens = []
        layers, taken = lora.token_layers(model), lora.taken_token_layers(model, self.settings)
        # peft cannot train single rows of a sharded layer everywhere, nor of one whose tied twin trains otherwise.
        # Its 0.17 cannot train those of an output layer.
        is_tied = len({id(layer.weight) for layer in layers.values()}) < len(layers)
        more = []
        if tokens and (self.context.zero_stage == 3 or (is_tied and taken) or _is_older("peft", 0, 18)):
            more = [name for name in layers if name not in taken] if new or not taken else []
            tokens = []
        whole += self.context.settle("whole token layers", more, [])
        return whole, self.context.settle("trained tokens", tokens, [])

    def adapted(self, model: Any, kind: str, export: str, new: Sequence[int] = (), ends: Sequence[int] = ()) -> Any:
        """`new` are tokens that the base has never seen, and `ends` those at which it has not stopped."""
        if not self.has_lora:
            return model
        whole, tokens = self._what_else_trains(model, new, ends)
        if self._own_rows and not lora.taken_token_layers(model, self.settings):
            self.base_differs.append("another embedding")
        revision = (self.model_kwargs or {}).get("revision")
        model = lora.with_lora(model, kind, self.settings, self.given, whole, tokens, revision)
        self.context.settled["lora"] = lora.settings_of(model)
        if self._as_model:
            self._as_model.load_into(model)
        if export == "merged":
            MergedAdapter(model).choose()
        elif self.base_differs:
            log.info(
                f"An adapter cannot carry {' or '.join(self.base_differs)}, so exports also hold the base weights."
            )
            AdapterWithBase(model).choose()
            if _is_older("transformers", 5):
                log.warning(
                    "transformers 4 may pass over the base in an adapter's folder, and then loads another model than "
                    "the one trained here. Open the export with transformers 5, or set lora_export to merged."
                )
        elif getattr(model, "is_quantized", False):
            log.info(
                "The adapter is trained on the quantized base. Load that the same way to use it, or set lora_export "
                "to merged for an export that scores as it does here."
            )
        return model
