"""Every engine option, once: type, default, help and checks. Keyword, YAML key and flag share each name."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ..errors import SurestepError
from .types import (
    Amount,
    Count,
    Duration,
    Natural,
    Options,
    Place,
    Positive,
    Several,
    Share,
    Steps,
    switch_or_text,
    word,
)
from .validation import checked

# What Trainer takes by position after val_dataset. The order is public.
POSITIONAL = (
    "batch_size", "weight_decay", "lr", "warmup_ratio", "num_workers", "lr_scheduler", "enable_ema", "num_epoch",
    "log_to", "work_dir", "tb_logdir", "save_strategy", "save_step", "save_epoch", "eval_strategy", "eval_step",
    "save_total_limit",
)  # fmt: skip

Strategy = Annotated[Literal["step", "epoch", "none"], word(steps="step", epochs="epoch", no="none", false="none")]
Precision = Annotated[
    Literal["no", "bf16", "fp16"], word(false="no", none="no", fp32="no", bfloat16="bf16", float16="fp16")
]


class GroupSettings(Options):
    lr: Amount | None = None
    weight_decay: Amount | None = None


class ValueSchedule(Options):
    points: Annotated[dict[float, float], Field(min_length=1)]
    by: Literal["step", "epoch"] = "step"
    shape: Literal["linear", "cosine", "constant"] = "linear"

    @model_validator(mode="before")
    @classmethod
    def _points_alone(cls, value: Any) -> Any:
        return {"points": value} if isinstance(value, dict) and not value.keys() & cls.model_fields.keys() else value


class Data(Options):
    """Batches"""

    batch_size: Count | Literal["auto"] = 8
    """Examples in one micro-batch on one process. auto: the most that fit, within global_batch_size (default 32)."""
    batch_tokens: Count | None = None
    """Cut a step into micro-batches of at most so many tokens, with padding. global_batch_size then defaults to 32."""
    eval_batch_size: Count | None = None
    """Examples in one batch of an eval. Default: as batch_size or batch_tokens says."""
    global_batch_size: Count | None = None
    """Examples in one optimizer step, over all processes. Default: batch_size x accumulation x processes."""
    gradient_accumulation_steps: Count | None = None
    """Micro-batches per process in one step. A resumed run keeps its stored global batch."""
    drop_last: bool = True
    """Leave out an epoch's short last step. False: it is weighted by what it holds."""
    shuffle: bool = True
    """False: every epoch takes the examples in the dataset's order."""
    stream_sharding: Literal["surestep", "own"] = "surestep"
    """own: the training stream gives each rank and loader worker its own part, as webdataset does."""
    group_by_length: bool = False
    """Draw each step from examples of similar length. Needs `lengths`, which the built-in tasks have."""
    num_workers: Natural = 0
    """Loader processes per rank. The result does not depend on it."""
    seed: Annotated[Natural, Field(lt=2**32)] = 42
    """Decides the order of the data and every random draw."""


class Length(Options):
    """Length of the run"""

    num_epoch: Positive = 1
    """Passes over the training set."""
    max_steps: Count | None = None
    """Optimizer steps. Wins over num_epoch."""
    time_limit: Duration | None = None
    """Stop with a checkpoint this long after the launch, as in 3h50m. The launcher's restarts count too."""
    patience: Count | None = None
    """Finish after this many evals in a row in which the monitored figure did not improve."""
    min_delta: Amount = 0.0
    """For patience, an improvement counts only if it is larger than this."""


class Optimization(Options):
    """Optimization"""

    optimizer: str = "adamw"
    """adamw, adam, sgd, rmsprop, adafactor, muon, any other torch.optim class, or an import path."""
    optimizer_args: dict[str, Any] = Field(default_factory=dict)
    """Further arguments of the optimizer, such as {betas: [0.9, 0.99]}."""
    lr: Amount = 3e-4
    """Peak learning rate."""
    weight_decay: Amount = 0.01
    """Never applied to biases and norm weights."""
    max_grad_norm: Amount = 1.0
    """Clip the gradient to this norm. 0 turns clipping off."""
    lr_scheduler: Annotated[str, word(none="constant_with_warmup")] = "linear"
    """linear, cosine, constant, onecycle, warmup_stable_decay, or another name from docs/optimization.md."""
    lr_scheduler_args: dict[str, Any] = Field(default_factory=dict)
    """Further arguments of the schedule."""
    warmup_ratio: Share = 0.0
    """Share of the run over which the learning rate rises from 0."""
    warmup_steps: Natural | None = None
    """The same as a number of steps. Wins over warmup_ratio."""
    final_lr: Amount | None = None
    """Where the schedule's decay ends. Default: 0."""
    lr_interval: Literal["step", "epoch"] = "step"
    """After the warm-up, the rate changes every step or once an epoch. Also for milestones and your own scheduler."""
    param_groups: dict[str, GroupSettings] = Field(default_factory=dict)
    """lr and weight_decay by parameter glob, such as {"head.*": {lr: 1e-3}}. The first match counts."""


class Start(Options):
    """Starting weights"""

    init_from: Place | None = None
    """Start a new run from a checkpoint, run folder, export, .pt or .safetensors file, or from a URL of one."""
    init_ignore: Several[str] = Field(default_factory=list)
    """Globs of the tensors that init_from leaves as they are."""
    init_rename: dict[str, str] = Field(default_factory=dict)
    """Their prefix to ours, such as {encoder.: backbone.}."""
    init_optimizer: bool = False
    """Also take the checkpoint's optimizer state."""
    init_step: bool = False
    """Also take its step count, and so its place in the schedule and the data."""
    freeze: Several[str] = Field(default_factory=list)
    """Globs of the parameters that are not trained."""
    train_only: Several[str] = Field(default_factory=list)
    """Globs of the only parameters that are trained."""
    unfreeze: dict[str, Natural] = Field(default_factory=dict)
    """Globs of parameters that stay frozen for so many steps and then train, such as {encoder: 1000}."""
    freeze_statistics: bool = False
    """Keep frozen BatchNorm layers in eval mode, so that their running statistics are used and do not move."""


class Losses(Options):
    """Losses and averaging"""

    loss_weights: dict[str, float] = Field(default_factory=dict)
    """Factor of each *_loss output, for a model that returns no `loss`. Default: 1 each."""
    schedules: dict[str, ValueSchedule] = Field(default_factory=dict)
    """Other numbers that change during the run, such as {loss_weights.kl_loss: {0: 0, 1000: 1}}."""
    max_bad_steps: Count = 10
    """Stop after this many steps in a row with a NaN or infinite loss or gradient."""
    skip_steps: Steps = Field(default_factory=list)
    """Steps that are left out, such as [800, 1200-1210]. All others keep their examples and their rate."""
    skip_spikes: Positive | None = None
    """Skip an update whose gradient norm lies this many standard deviations above the recent ones, such as 6."""
    enable_ema: bool = False
    """Keep an fp32 moving average of the weights, and use it for eval, sampling and export."""
    ema_decay: Share = 0.999
    """Share of the average that is kept in each step."""
    ema_warmup: Natural = 10
    """The decay at step s is at most (1 + s) / (ema_warmup + s). 0: no warm-up."""
    ema_interval: Count = 1
    """Update the average every this many steps, with the decay raised to that power."""


class Hardware(Options):
    """Hardware"""

    mixed_precision: Precision = "no"
    """no (fp32), bf16 or fp16. Default: what the launcher or the DeepSpeed file says."""
    pure_bf16: bool = False
    """Step bf16 weights as they are, without fp32 masters. That halves the memory, and loses small updates."""
    deepspeed: Place | None = None
    """A DeepSpeed JSON file, or one of zero1, zero2, zero2_offload, zero3, zero3_offload."""
    fsdp: bool = False
    """Shard weights, gradients and optimizer state over the processes, with torch's FSDP2."""
    fsdp_wrap: Several[str] = Field(default_factory=list)
    """Globs of the names or classes of the modules that FSDP gathers one at a time, or none. Default: its blocks."""
    fsdp_offload: bool = False
    """Keep FSDP's shards in the host's memory, and run the optimizer there."""
    gradient_checkpointing: bool = False
    """Save memory by computing each block's activations again in the backward pass."""
    chunked_loss: bool | None = None
    """Compute a transformers language model's loss without holding all logits. Default: in the built-in tasks."""
    compile: Annotated[bool | str, BeforeValidator(switch_or_text)] = False
    """Use torch.compile: true, or the name of a compiler back end."""
    tf32: bool = False
    """Allow TF32 matrix products on a GPU: faster, and less exact than fp32."""
    cudnn_benchmark: bool = False
    """Let cuDNN time its kernels and pick the fastest. A resumed run may then differ in its last bits."""
    deterministic: bool = False
    """Use only deterministic GPU kernels. On a GPU, the same bits need it."""
    bitwise: bool = False
    """Give the same bits on any number of processes, with or without FSDP. It turns deterministic on."""
    timeout: Duration = 1800
    """How long a rank waits for the others before the run fails, in seconds or as in 10m."""
    find_unused_parameters: bool = False
    """Under DDP, allow trained parameters that a forward pass does not use."""
    sync_batchnorm: bool = False
    """BatchNorm takes its statistics over the micro-batches that all ranks run at that moment."""


class Saving(Options):
    """Saving and resuming"""

    work_dir: Place = "runs/default"
    """The run folder."""
    resume: Annotated[bool | Place, BeforeValidator(switch_or_text)] = True
    """true: carry on from the newest whole checkpoint in work_dir. false: insist on a new run. Or a checkpoint."""
    overwrite: bool = False
    """Start again in a work_dir that holds a run. That run is moved to set_aside_run/, and nothing is deleted."""
    save_strategy: Strategy = "epoch"
    """step, epoch or none. A run also saves whenever it ends or is stopped."""
    save_step: Count = 500
    """Steps between saves, with save_strategy step."""
    save_epoch: Positive = 1
    """Epochs between saves, with save_strategy epoch. May be a fraction."""
    save_total_limit: Count | None = None
    """Checkpoints to keep. Default: all."""
    save_minutes: Positive | None = None
    """Also save when this many minutes have passed since the last save."""
    snapshot_step: Count | None = None
    """Export the weights to snapshots/step_N every this many steps. Rotation keeps them."""
    mirror: Place | None = None
    """An fsspec URL, such as s3://bucket/run, to copy checkpoints to and to resume from."""


class Evaluation(Options):
    """Evaluation"""

    eval_strategy: Strategy = "epoch"
    """step, epoch or none. Unless none, the last step is evaluated too."""
    eval_step: Count = 500
    """Steps between evals, with eval_strategy step."""
    eval_epoch: Positive = 1
    """Epochs between evals, with eval_strategy epoch. May be a fraction."""
    eval_on_start: bool = False
    """Also evaluate before the first step."""
    eval_max_batches: Count | None = None
    """Evaluate only the first examples of each validation set: this many batches in all."""
    eval_grad: bool = False
    """Leave autograd on in eval, for a loss that takes gradients itself, such as a gradient penalty."""
    monitor: str | None = None
    """The figure that picks best/, such as accuracy, eval/loss or train/loss. Default: the eval loss."""
    monitor_mode: Annotated[Literal["auto", "min", "max"], word(lower="min", higher="max")] = "auto"
    """Whether lower or higher is better. auto knows the usual names."""
    best_after_step: Natural = 0
    """Track the best only after this step."""
    keep_every_best: bool = False
    """Also keep each model that was the best so far, in snapshots/best_N."""


class Logging(Options):
    """Logging"""

    log_to: Several[Annotated[Literal["tensorboard", "wandb", "none"], word(no="none", false="none")]] = Field(
        default_factory=lambda: ["tensorboard"]  # type: ignore[arg-type]
    )
    """Any of tensorboard, wandb, none. The console and metrics.jsonl are always written."""
    log_step: Count = 50
    """Steps between log lines. Losses are the weighted mean since the last line."""
    tb_logdir: Place | None = None
    """Events go to tb_logdir/<work_dir's name>. Default: work_dir/tensorboard."""
    progress: Annotated[Literal["auto", "bar", "plain", "json", "none"], word(no="none", false="none")] = "auto"
    """auto is a bar on a terminal and plain lines elsewhere."""
    sample_from_step: Natural = 0
    """Call sample_fn after the evals from this step on."""
    wandb_project: str | None = None
    """Default: W&B's own, or WANDB_PROJECT."""
    wandb_entity: str | None = None
    """The W&B team or user."""
    wandb_id: str | None = None
    """Default: a new id, which later launches of the run keep."""
    wandb_name: str | None = None
    """Default: work_dir's name."""
    wandb_notes: str | None = None
    """A description of the run."""
    wandb_tags: Several[str] = Field(default_factory=list)
    """Tags of the run."""
    wandb_log_model: bool = False
    """Store final/ and best/ as W&B artifacts when the run finishes."""


class Debugging(Options):
    """Finding problems"""

    overfit_batch: bool = False
    """Train on the same first examples in every step. The loss should fall to about 0."""
    max_examples: Count | None = None
    """Train on the first examples only."""
    sanity_eval: Natural = 0
    """Evaluate this many batches before training, without logging them, to meet errors early."""
    profile_steps: Annotated[Several[Count], Field(max_length=2)] = Field(default_factory=list)
    """The first and last step for torch.profiler, as in 10,12."""
    log_timings: bool = False
    """Log a step's time for data, forward, backward and update. On a GPU this waits for the device."""
    log_layer_norms: bool = False
    """Log each layer's parameter and gradient norm."""
    log_flops: bool = False
    """Log an estimate of FLOPs, and the utilisation where the device's peak is known."""
    peak_tflops: Positive | None = None
    """One device's peak, for the utilisation. Known for 16-bit work on V100, A100, L40S, H100 and H200."""


SECTIONS = (Data, Length, Optimization, Start, Losses, Hardware, Saving, Evaluation, Logging, Debugging)


class Config(Debugging, Logging, Evaluation, Saving, Hardware, Losses, Start, Optimization, Length, Data):
    """The options of a run. docs/options.md lists them."""

    @model_validator(mode="after")
    def _an_interval_names_its_strategy(self) -> Self:
        # `--save_step 100` alone must not be ignored because the default strategy is by epoch.
        for kind in ("save", "eval"):
            if self.given(f"{kind}_step") and not self.given(f"{kind}_strategy") and not self.given(f"{kind}_epoch"):
                setattr(self, f"{kind}_strategy", "step")
        return self

    @model_validator(mode="after")
    def _kernels_agree(self) -> Self:
        if self.deterministic and self.cudnn_benchmark:
            raise ValueError(
                "deterministic and cudnn_benchmark are both true, but timing picks other kernels each time. Drop one."
            )
        return self

    @model_validator(mode="after")
    def _bits_can_be_equal(self) -> Self:
        reasons = {
            "deterministic is false": self.given("deterministic") and not self.deterministic,
            "cudnn_benchmark picks other kernels each time": self.cudnn_benchmark,
            "sync_batchnorm takes its statistics over however many ranks there are": self.sync_batchnorm,
            "with stream_sharding own, a step's examples depend on the ranks": self.stream_sharding == "own",
        }
        if self.bitwise and (reason := next((text for text, holds in reasons.items() if holds), None)):
            raise ValueError(f"bitwise is true, but {reason}. Drop one of the two.")
        return self

    @model_validator(mode="after")
    def _one_thing_sizes_a_micro_batch(self) -> Self:
        if self.batch_tokens and self.batch_size == "auto":
            raise ValueError("batch_tokens is given, but batch_size auto would find a size itself. Drop one.")
        return self

    @model_validator(mode="after")
    def _order_is_clear(self) -> Self:
        if self.group_by_length and not self.shuffle:
            raise ValueError("shuffle is false, but group_by_length draws an order of its own. Drop one.")
        return self

    @model_validator(mode="after")
    def _init_options_have_a_source(self) -> Self:
        for name in ("init_ignore", "init_rename", "init_optimizer", "init_step"):
            if getattr(self, name) and not self.init_from:
                raise ValueError(f"{name} is set, but init_from is not. Give init_from, or drop {name}.")
        return self

    def given(self, name: str) -> bool:
        """Whether the user set this option, as opposed to leaving its default."""
        return name in self.model_fields_set and getattr(self, name) is not None

    def changed(self, values: Mapping[str, Any], places: Mapping[str, str] | None = None) -> "Config":
        """A checked copy with these values. `places` says where each came from, for errors."""
        mine = {name: getattr(self, name) for name in self.model_fields_set}
        return checked(Config, {**mine, **values}, Config.model_fields, places or {})

    def frozen(self) -> "FrozenConfig":
        return FrozenConfig.model_construct(set(self.model_fields_set), **dict(self))


class FrozenConfig(Config):
    """The options that a run was built from. A later change would reach some of its parts and miss the others."""

    def __copy__(self) -> Config:  # type: ignore[override]
        """A copy may be edited, to start another run from."""
        return Config.model_construct(set(self.model_fields_set), **dict(self))

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Config:  # type: ignore[override]
        return self.__copy__().__deepcopy__(memo)

    def __setattr__(self, name: str, value: Any) -> None:
        raise SurestepError(
            f"A Trainer's options cannot change once it is made. Give {name}={value!r} to Trainer(...), "
            "or use the schedules option for a number that changes during the run."
        )
