"""A user's DeepSpeed file and the launcher's settings, reconciled with the options.

The file's optimizer, schedule, precision, clipping and batch sizes become ordinary options, so that they mean the same
under every layout. DeepSpeed gets the rest.

The FSDP settings that `accelerate launch` hands its processes, as options.

Reading a DeepSpeed file as people write it.
"""

import copy
import json
import os
import re
import shutil
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from accelerate.utils import parse_flag_from_env

from ..config import Config
from ..config.files import shallow_json
from ..errors import SurestepError, did_you_mean
from ..messages import WrappedLogger
from ..optim.build import optimizer_class
from ..text_files import read_settings

log = WrappedLogger(__name__)


AUTO = "auto"
_PACKAGE = Path(__file__).parents[1]
SHIPPED = _PACKAGE / "ds_configs" if (_PACKAGE / "ds_configs").is_dir() else _PACKAGE.parent / "ds_configs"
_SECTIONS = ("zero_optimization", "fp16", "bf16", "bfloat16", "amp", "optimizer", "scheduler", "tensor_parallel")
# The file's plain numbers, and the option that each one sets.
NUMBERS = {
    "train_micro_batch_size_per_gpu": "batch_size",
    "train_batch_size": "global_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
}


def _as_meant(value: Any) -> Any:
    """`"16"` and `16.0` are 16, and `"Auto"` is "auto". DeepSpeed would fail on some of these in mid-run."""
    if isinstance(value, str):
        value = value.strip()
        if value.lower() in (AUTO, "true", "false"):
            return {"true": True, "false": False}.get(value.lower(), AUTO)
        value = float(value) if re.fullmatch(r"-?\d+(\.\d*)?([eE][-+]?\d+)?", value) else value
    return int(value) if isinstance(value, float) and value.is_integer() else value


def read_file(name: str) -> dict[str, Any]:
    shipped = {path.stem: path for path in SHIPPED.glob("*.json")}
    path = Path(name)
    if not path.is_file() and (key := name.removeprefix("ds_configs/").removesuffix(".json")) in shipped:
        path = shipped[key]
    if not path.is_file():
        raise SurestepError(
            f'deepspeed is "{name}", but there is no such file. Give a path, or one of {", ".join(sorted(shipped))}.'
        )

    def once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if twice := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise SurestepError(f'{name}: "{twice[0]}" is set twice in one section. Keep one.')
        return {key: _as_meant(value) for key, value in pairs if value is not None}

    # DeepSpeed allows comments and trailing commas. Strings are matched first, so that they stay as they are.
    # What is never closed matches to the end, or the search would start again from each of its characters.
    text = read_settings(path)
    for noise in (r"//[^\n]*|#[^\n]*|/\*.*?(?:\*/|\Z)", r",(?=\s*+[}\]])"):
        pattern = rf'("(?:\\.|[^"\\])*+"?)|{noise}'
        text = re.sub(pattern, lambda match: match[1] or "\n" * match[0].count("\n"), text, flags=re.DOTALL)
    try:
        file = shallow_json(text, json.JSONDecoder(object_pairs_hook=once))
    except SurestepError:
        raise
    except json.JSONDecodeError as error:
        raise SurestepError(f"{name} line {error.lineno}: {error.msg}. Correct the JSON.") from None
    except ValueError as error:
        raise SurestepError(f"{name}: {error}. Correct the JSON.") from None
    if not isinstance(file, dict):
        raise SurestepError(f'{name} should hold one JSON object, such as {{"zero_optimization": {{"stage": 2}}}}.')
    for key, value in file.items():
        if key in _SECTIONS and not isinstance(value, dict) and value != AUTO:
            raise SurestepError(f'{name}: "{key}" is {value!r}, but should be a section in braces.')
        # DeepSpeed ignores a key that it does not know, and would train without the setting.
        for known in (*_SECTIONS, *NUMBERS):
            near = (
                len(known) > 8
                and abs(len(key) - len(known)) < 2
                and key[:4] == known[:4]
                and did_you_mean(key, [known])
            )
            if key not in (*_SECTIONS, *NUMBERS) and (near or key.strip().lower() == known):
                raise SurestepError(f'{name}: DeepSpeed has no setting "{key}". Did you mean "{known}"?')
    for key, value in file["fp16"].items() if isinstance(file.get("fp16"), dict) else ():
        if isinstance(value, str) and value != AUTO:
            raise SurestepError(f'{name}: fp16.{key} is "{value}", but should be a number, true, false or "auto".')
    return {key: value for key, value in file.items() if key not in _SECTIONS or isinstance(value, dict)}


# FSDP1's strategies, by name and number: whether a block is let go after its forward pass.
RESHARDS = {"full_shard": True, "1": True, "shard_grad_op": False, "2": False, "false": False}
HYBRID = {"hybrid_shard": True, "4": True, "hybrid_shard_zero2": False, "5": False}


def _said(name: str) -> str:
    value = os.environ.get(f"FSDP_{name}", "").strip()
    return "" if value.lower() == "none" else value


def from_launcher() -> tuple[dict[str, Any], bool, list[str]]:
    """The options, whether blocks are resharded after the forward pass, and what runs in place of something."""
    if not parse_flag_from_env("ACCELERATE_USE_FSDP"):
        return {}, True, []
    # With this, transformers would leave other ranks' weights empty, also those of a teacher that nothing sends them.
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
    # The launcher exports its defaults too, so only other values count as the user's.
    strategies = [_said(name).lower() for name in ("RESHARD_AFTER_FORWARD", "SHARDING_STRATEGY")]
    strategy = next((each for each in strategies if each not in ("", "true", "full_shard", "1")), "full_shard")
    options: dict[str, Any] = {}
    if _said("ACTIVATION_CHECKPOINTING").lower() == "true":
        options["gradient_checkpointing"] = True
    if strategy in ("no_shard", "3"):
        return options, True, ["DDP runs in place of FSDP's NO_SHARD"]
    options["fsdp"] = True
    if _said("OFFLOAD_PARAMS").lower() == "true":
        options["fsdp_offload"] = True
    policy = _said("AUTO_WRAP_POLICY").lower()
    if policy == "no_wrap":
        options["fsdp_wrap"] = ["none"]
    elif policy != "size_based_wrap" and (classes := _said("TRANSFORMER_CLS_TO_WRAP")):
        options["fsdp_wrap"] = classes
    substitutes = {
        "FSDP2 runs in place of FSDP1": _said("VERSION") == "1",
        "the model is sharded over all ranks, and not within each machine": strategy in HYBRID,
        "blocks are chosen by fsdp_wrap or the model's lists, and not by size": policy == "size_based_wrap",
        "fsdp_ignored_modules are sharded too": bool(_said("IGNORED_MODULES")),
        "checkpointed activations stay on the device": _said("ACTIVATION_CHECKPOINTING_OFFLOAD").lower() == "true",
    }
    return options, (RESHARDS | HYBRID).get(strategy, True), [text for text, holds in substitutes.items() if holds]


_RECIPE = (
    "optimizer",
    "optimizer_args",
    "lr",
    "weight_decay",
    "max_grad_norm",
    "lr_scheduler",
    "lr_scheduler_args",
    "warmup_steps",
    "batch_size",
)


class ConfigConflict(SurestepError):
    """Between a DeepSpeed file, or the launcher, and the options."""


@dataclass
class LaunchConfig:
    """The options together with what the launcher and a DeepSpeed file say."""

    config: Config
    source: str = "the launcher"
    file: dict[str, Any] = field(default_factory=dict)
    stage: int = 0
    adopted: dict[str, Any] = field(default_factory=dict)  # Options that the file or the launcher set.
    substitutes: list[str] = field(default_factory=list)  # What runs in place of something that cannot.
    recipe_from: str = ""
    reshards: bool = True  # Whether FSDP lets go of a block between its forward and backward passes.

    def recipe(self) -> dict[str, Any]:
        """For checkpoints: how the file or the launcher has the model trained."""
        options = {key: self.adopted[key] for key in _RECIPE if key in self.adopted}
        return {"source": self.recipe_from or self.source, "options": options}

    def with_recipe(self, recipe: dict[str, Any] | None) -> "LaunchConfig":
        """A run that leaves its DeepSpeed file behind keeps the recipe that came from it, unless given another."""
        if not recipe or recipe["source"] == self.source:
            return self
        given = {option for option in Config.model_fields if self.config.given(option)}
        kept = {
            option: value
            for option, value in recipe["options"].items()
            if not given & {option, option.removesuffix("_args"), option.replace("_steps", "_ratio")}
        }
        if not kept:
            return self
        return replace(
            self, config=self.config.changed(kept), adopted=self.adopted | kept, recipe_from=recipe["source"]
        )


def _from_launcher() -> dict[str, Any]:
    """The file that `accelerate launch --use_deepspeed` describes with its own flags."""
    zero: dict[str, Any] = {"stage": int(os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE", 2))}
    for part in ("optimizer", "param"):
        zero[f"offload_{part}"] = {
            "device": os.environ.get(f"ACCELERATE_DEEPSPEED_OFFLOAD_{part.upper()}_DEVICE", "none")
        }
    return {"zero_optimization": zero}


def _without_auto(section: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in section.items() if value != AUTO}


def _on(section: Any) -> bool | None:
    value = str((section or {}).get("enabled", AUTO)).lower()
    return None if value == AUTO else value in ("true", "1")


# Something that the file or the launcher says: its place there, our option, and the value.
Claim = tuple[str, str, Any]


def _optimizer_claims(section: dict[str, Any], options: LaunchConfig, cpu: bool) -> list[Claim]:
    given = _without_auto(section.get("params") or {})
    claims: list[Claim] = [
        (f"optimizer.params.{key}", key, given.pop(key)) for key in ("lr", "weight_decay") if key in given
    ]
    written = str(section.get("type", AUTO))
    name = written.lower()
    if name == "lion" and shutil.which("c++"):
        offloaded = options.file["zero_optimization"].get("offload_optimizer", {}).get("device", "none") != "none"
        name = f"deepspeed.ops.lion.{'DeepSpeedCPULion' if cpu or offloaded else 'FusedLion'}"
    elif name in ("adam", "adamw", "fusedadam", "cpuadam", "lion", "lamb", "onebitadam", "onebitlamb", "zerooneadam"):
        # DeepSpeed's "Adam" decouples its weight decay unless told otherwise.
        name = "adamw" if name == "adamw" or given.get("adam_w_mode", True) else "adam"
        dropped = [key for key in given if key not in ("betas", "eps", "amsgrad", "adam_w_mode", "torch_adam")]
        if not given.get("torch_adam") or dropped:
            options.substitutes.append(
                f"torch's fused {optimizer_class(name).__name__}, which needs no compiler, runs in place of "
                f"DeepSpeed's {written}" + (f", without {', '.join(dropped)}" if dropped else "")
            )
        given = {key: given[key] for key in ("betas", "eps", "amsgrad") if key in given}
    elif name != AUTO:
        try:
            optimizer_class(name)
        except SurestepError:
            raise SurestepError(
                f'{options.source}: optimizer.type is "{written}", but should be AdamW or the like.'
            ) from None
    given = {key: value for key, value in given.items() if key not in ("torch_adam", "adam_w_mode")}
    claims += [("optimizer.type", "optimizer", name)] if name != AUTO else []
    return claims + [(f"optimizer.params.{key}", f"optimizer_args.{key}", value) for key, value in given.items()]


def _scheduler_claims(section: dict[str, Any]) -> list[Claim]:
    given = _without_auto(section.get("params") or {})
    ours = {"warmup_max_lr": "lr", "warmup_num_steps": "warmup_steps"}
    claims = [
        (f"scheduler.params.{key}", ours.get(key, f"lr_scheduler_args.{key}"), value) for key, value in given.items()
    ]
    if (name := section.get("type", AUTO)) == AUTO:
        return [claim for claim in claims if claim[1] in ours.values()]
    return [("scheduler.type", "lr_scheduler", str(name).lower()), *claims]


def _claims(options: LaunchConfig, cpu: bool) -> list[Claim]:
    file, environment = options.file, os.environ
    claims = [(key, option, file[key]) for key, option in NUMBERS.items() if file.get(key, AUTO) != AUTO]
    if _on(file.pop("amp", None)):
        file["fp16"] = {"enabled": True}
        options.substitutes.append("DeepSpeed's fp16 runs in place of Apex AMP")
    file["bf16"] = file.pop("bfloat16", file.get("bf16", {}))
    for kind in ("fp16", "bf16"):
        if _on(file.get(kind)):
            claims.append((f"{kind}.enabled", "mixed_precision", kind))
    if (file.get("scheduler", {}).get("params") or {}).get(
        "cycle_momentum", file.get("scheduler", {}).get("type") == "OneCycle"
    ):
        options.substitutes.append("OneCycle cycles the learning rate alone, not the momentum")
    claims += _optimizer_claims(file.pop("optimizer", {}), options, cpu) + _scheduler_claims(file.pop("scheduler", {}))
    # The launcher exports its defaults too, so only other values count as the user's.
    if (precision := environment.get("ACCELERATE_MIXED_PRECISION", "no")) != "no" and (
        options.source != "the launcher" or not options.config.given("mixed_precision")
    ):
        claims.append(("the launcher's mixed_precision", "mixed_precision", precision))
    for option, key in (("gradient_accumulation_steps", "ACCUMULATION_STEPS"), ("max_grad_norm", "CLIPPING")):
        if (value := environment.get(f"ACCELERATE_GRADIENT_{key}", AUTO)) not in (AUTO, "1", "none"):
            claims.append((f"the launcher's gradient_{key.lower()}", option, float(value)))
    return claims


def _yield_to_names(options: LaunchConfig, claims: list[Claim]) -> None:
    """An optimizer or scheduler that the file names replaces the options' own, with its arguments."""
    config = options.config
    for place, option, name in claims:
        if option in ("optimizer", "lr_scheduler") and config.given(option) and getattr(config, option).lower() != name:
            options.substitutes.append(f"its {place}, {name}, runs in place of {option} {getattr(config, option)}")
            options.config = options.config.changed({option: name, f"{option}_args": {}})


def _adopt(options: LaunchConfig, claims: list[Claim]) -> None:
    """Take each claim as an option. Where the user set that option otherwise, list every conflict in one error."""
    _yield_to_names(options, claims)
    config, conflicts = options.config, []
    places: dict[str, str] = {}
    for place, path, value in claims:
        option, _, key = path.partition(".")
        if key:
            mine = getattr(config, option).get(key)
            options.adopted.setdefault(option, dict(getattr(config, option)))[key] = value
        else:
            value = getattr(Config().changed({option: value}, {option: f"{options.source}, {place}"}), option)
            mine = getattr(config, option) if config.given(option) else None
            if option in places and options.adopted[option] != value and mine is None:
                conflicts.append(f"{place} is {value}, but {places[option]} is {options.adopted[option]}")
            options.adopted[option], places[option] = value, place
        if (
            mine is not None
            and (list(mine) if isinstance(mine, tuple) else mine) != value
            and str(mine).lower() != value
        ):
            conflicts.append(f"{place} is {value}, but {path} is {mine}")

    def stated(option: str) -> Any:
        return getattr(config, option) if config.given(option) else None

    if (precision := options.adopted.get("mixed_precision", config.mixed_precision)) != "no" and _on(
        options.file.get(precision)
    ) is False:
        conflicts.append(f"{precision}.enabled is false, but mixed_precision is {precision}")
    if "warmup_steps" in places and stated("warmup_ratio") is not None and stated("warmup_steps") is None:
        conflicts.append(
            f"{places['warmup_steps']} is {options.adopted['warmup_steps']}, but warmup_ratio is {config.warmup_ratio}"
        )
    total = options.adopted.get("lr_scheduler_args", {}).get("total_num_steps")
    if total and config.max_steps and total != config.max_steps:
        conflicts.append(f"scheduler.params.total_num_steps is {total}, but max_steps is {config.max_steps}")
    options.config = config.changed(options.adopted)
    size, accumulation = options.config.global_batch_size, options.adopted.get("gradient_accumulation_steps")
    dp_size = int(os.environ.get("WORLD_SIZE", 1))
    if size and accumulation and not options.config.given("batch_size") and size % (accumulation * dp_size) == 0:
        options.config = options.config.changed({"batch_size": size // (accumulation * dp_size)})
        options.adopted["batch_size"] = options.config.batch_size
    batch = options.config.batch_size
    if size and accumulation and isinstance(batch, int) and batch * accumulation * dp_size != size:
        conflicts.append(
            f"{places['gradient_accumulation_steps']} is {accumulation}, but global_batch_size {size} at batch_size "
            f"{batch} on {dp_size} process(es) needs {size / batch / dp_size:g}"
        )
    if conflicts:
        lines = "\n  ".join([f"{options.source} contradicts the options:", *conflicts])
        way = (
            'Write "auto" for each of these in the file' if options.source != "the launcher" else "Change its settings"
        )
        raise ConfigConflict(f"{lines}\n{way}, or drop the option.")


def _substitute(options: LaunchConfig, cpu: bool) -> None:
    """Put the nearest equivalent in place of what cannot run here."""
    file, zero = options.file, options.file["zero_optimization"]
    if cpu and options.stage and options.config.mixed_precision == "fp16":
        options.config = options.config.changed({"mixed_precision": "bf16"})
        options.substitutes.append("DeepSpeed has no fp16 on a CPU, so bf16 runs in its place")
    for part in ("offload_optimizer", "offload_param"):
        offload = zero.get(part, {})
        if offload.get("device") == "nvme" or offload.get("ratio", 1) != 1:
            zero[part] = {"device": "cpu", "pin_memory": offload.get("pin_memory", False)}
            options.substitutes.append(f"{part} goes wholly to CPU memory, where export and EMA can read it")
    if zero.pop("round_robin_gradients", False):
        # With it, DeepSpeed's map from parameters to partitions is wrong, and an export would be too.
        options.substitutes.append("gradients are partitioned in order, not round robin, which changes only the speed")
    in_fp32 = (file.get("data_types") or {}).get("grad_accum_dtype") == "fp32"
    if options.stage == 1 and in_fp32 and options.config.mixed_precision == "bf16":
        options.stage = 2
        options.substitutes.append("stage 2 runs in place of stage 1, which applies NaN updates with fp32 accumulation")


def _refuse_mixed_back_ends(options: LaunchConfig) -> None:
    config = options.config
    if config.fsdp and options.stage:
        raise SurestepError(f"fsdp is on, and {options.source} asks for ZeRO-{options.stage}. Keep one of the two.")
    if config.bitwise and options.stage:
        raise SurestepError(
            f"bitwise cannot hold under ZeRO-{options.stage}, which adds and clips gradients in an order of its own. "
            "Give --fsdp in place of DeepSpeed: it shards the model and keeps the bits, and resumes ZeRO's checkpoints."
        )
    if not config.fsdp and (unused := [name for name in ("fsdp_wrap", "fsdp_offload") if getattr(config, name)]):
        log.warning(f"{', '.join(unused)}: not used without fsdp, so the model is not sharded by it.")


def reconcile(config: Config, cpu: bool) -> LaunchConfig:
    options, name = LaunchConfig(config), config.deepspeed
    if parse_flag_from_env("ACCELERATE_USE_DEEPSPEED"):
        launched = os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
        if name and launched != "none" and read_file(name) != read_file(launched):
            raise SurestepError(
                f"--deepspeed is {name}, but the launcher's DeepSpeed file is {launched}. Give only one."
            )
        name = name or (launched if launched != "none" else None)
        options.file = _from_launcher()
    if name:
        options.source, options.file = name, read_file(name)
    file = options.file
    zero = file["zero_optimization"] = file.get("zero_optimization", {})
    for part in ("offload_optimizer", "offload_param"):
        if part in zero:
            zero[part] = _without_auto(zero[part]) if isinstance(zero[part], dict) else {}
    if zero.pop("cpu_offload", False) is True:  # The older spelling.
        zero["offload_optimizer"] = {"device": "cpu"}
    stage = {AUTO: "2"}.get(str(zero.get("stage", 0)), str(zero.get("stage", 0)))
    if stage not in ("0", "1", "2", "3"):
        raise SurestepError(f"{options.source}: zero_optimization.stage is {stage}, but should be 0, 1, 2 or 3.")
    options.stage = int(stage)
    for key, size in (
        ("tensor_parallel", file.get("tensor_parallel", {}).get("autotp_size")),
        ("sequence_parallel_size", file.get("sequence_parallel_size")),
    ):
        if size not in (None, 0, 1, AUTO):
            raise SurestepError(
                f"{options.source} asks for {key}, which surestep does not support. Take it out of the file."
            )
    of_fsdp, options.reshards, substitutes = from_launcher()
    options.substitutes += substitutes
    _adopt(options, _claims(options, cpu) + [(f"its FSDP config's {key}", key, of_fsdp[key]) for key in of_fsdp])
    _substitute(options, cpu)
    _refuse_mixed_back_ends(options)
    return options


def filled(
    options: LaunchConfig, batch_size: int, accumulation: int, dp_size: int, width: int | None
) -> dict[str, Any]:
    """The file for DeepSpeed. An "auto" that nothing here fills falls back to DeepSpeed's default."""
    file = copy.deepcopy(options.file)
    zero = file["zero_optimization"]
    if width:
        # transformers' sizes, with a floor: a bucket for each tiny tensor would only slow a small model down.
        bucket = max(width * width, 1 << 16)
        sizes = {
            "reduce_bucket_size": bucket,
            "stage3_prefetch_bucket_size": int(0.9 * bucket),
            "stage3_param_persistence_threshold": 10 * width,
        }
        zero |= {key: size for key, size in sizes.items() if zero.get(key) == AUTO}
    zero["stage"] = options.stage
    for kind in ("fp16", "bf16"):
        file[kind] = {**file.get(kind, {}), "enabled": options.config.mixed_precision == kind}
    file["bf16"]["check_grad_overflow"] = True  # Or stages 1 and 2 apply a NaN update.
    file |= {
        "train_micro_batch_size_per_gpu": batch_size,
        "gradient_accumulation_steps": accumulation,
        "train_batch_size": batch_size * accumulation * dp_size,
        "zero_force_ds_cpu_optimizer": False,
        "steps_per_print": 10**12,
    }

    def pruned(section: dict[str, Any]) -> dict[str, Any]:
        return {
            key: pruned(value) if isinstance(value, dict) else value for key, value in _without_auto(section).items()
        }

    return pruned(file)
