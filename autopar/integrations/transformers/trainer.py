"""`transformers.Trainer` and its subclasses.

To the trainer, the compiled model behaves as one under DDP does. So a subclass's own loss code needs no change.
"""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import transformers
from torch import Tensor, nn

from autopar.api import open_weights
from autopar.checkpoint.run import keeping_random_state, load, save
from autopar.ddp import DistributedDataParallel
from autopar.distributed.preemption import listening
from autopar.errors import UsageError
from autopar.integrations.frameworks import compiled_for_framework, ddp_of, figures_to_log, unwrapped, wrapped
from autopar.integrations.transformers.batches import pad_id_of, padded_right, to_one_length
from autopar.integrations.transformers.evaluation import Evaluating
from autopar.integrations.transformers.pretrained import reading_nothing
from autopar.integrations.transformers.references import compile_references
from autopar.integrations.transformers.stopping import SaveAndStop
from autopar.runtime.losses import as_share
from autopar.runtime.module import original, runner_of
from autopar.runtime.parameters.loading import has_unread, point_at, read_whole
from autopar.runtime.runner import Runner
from autopar.runtime.takeover import is_meta
from autopar.runtime.whole import whole_parameters

T = TypeVar("T", bound=type)

_FOLDER = "autopar"


def adapt(trainer: T, **options: Any) -> T:
    """The class to use in place of a subclass of `transformers.Trainer`.

    It compiles a plain model with these `options`, or takes one that is compiled with `batch="local"`.
    """
    if not (isinstance(trainer, type) and issubclass(trainer, transformers.Trainer)):
        raise UsageError(f"adapt() takes a subclass of transformers.Trainer, not {trainer!r}")
    bases = (trainer,) if issubclass(trainer, _Adapted) else (_Adapted, trainer)
    return type(trainer.__name__, bases, {"_options": options, "__module__": trainer.__module__})  # type: ignore[return-value]


class _Adapted(Evaluating):
    """The methods that an adapted trainer overrides. It goes before the trainer's class."""

    _options: ClassVar[Mapping[str, Any]] = {}
    _is_built = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        before = cls.__mro__[: cls.__mro__.index(_Adapted)]
        if other := next(
            (c for c in before if issubclass(c, transformers.Trainer) and not issubclass(c, _Adapted)), None
        ):
            raise UsageError(
                f"derive from `autopar.huggingface.adapt({other.__name__})`, in place of these two classes"
            )

    def __init__(self, model: Any = None, *args: Any, **kwargs: Any) -> None:
        """The base class gets the plain model, which it may patch or wrap. What it leaves is what gets compiled."""
        if isinstance(model, DistributedDataParallel):
            raise UsageError("a trainer wraps its model itself: give it the module, without DistributedDataParallel")
        earlier = runner_of(model)
        with reading_nothing() as loaded:
            super().__init__(self._with_weights(original(model)), *args, **kwargs)
        if earlier is None:
            self.model = self._compiled(self.model, self._options)
        elif self.model is earlier.model and not (ddp_of(model) and _has_other_parameters(earlier)):
            self.model = self._compiled(model, self._options)
        else:
            self.model = self._compiled(self.model, {**_options_of(earlier, ddp_of(model) is None), **self._options})
        self.model_wrapped = self.callback_handler.model = self.model
        if self._joins_rows:
            self.args.average_tokens_across_devices = True  # the model's loss is the whole batch's
        self._is_built = True
        _without_ddp(self.accelerator)
        compile_references(self, self._runner)
        for other in filter(has_unread, loaded):
            read_whole(other)

    def _with_weights(self, model: Any) -> Any:
        """The model, pointed at the option `weights`, so that the base class can move it and add adapters."""
        if isinstance(model, nn.Module) and (weights := open_weights(model, self._options.get("weights"))):
            point_at(model, weights, is_quiet=os.environ.get("RANK", "0") != "0")
        return model

    def _move_model_to_device(self, model: nn.Module, device: Any) -> None:
        if not is_meta(model):  # `compile` gives such a one its values on the device
            super()._move_model_to_device(model, device)

    def _compiled(self, model: nn.Module, options: Mapping[str, Any]) -> nn.Module:
        given = {name: item for name, item in options.items() if name != "weights"}
        buffers = {"broadcast_buffers": self.args.ddp_broadcast_buffers}
        reads_outputs = self._has_own_loss or type(self).training_step is not transformers.Trainer.training_step
        model = compiled_for_framework(model, given, reads_outputs, buffers)
        runner = runner_of(model)
        assert runner is not None
        if source := options.get("weights"):
            runner.source = os.fspath(source)
        if runner.world.size != self.args.world_size:
            advice = " On CPUs, pass use_cpu=True to its arguments." if self.args.device.type == "cpu" else ""
            raise UsageError(f"the model has {runner.world.size} ranks, the Trainer {self.args.world_size}.{advice}")
        return model

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """After SIGTERM or SIGUSR1 on any rank, it saves a checkpoint and returns."""
        with listening() as take_signal:
            self.add_callback(callback := SaveAndStop(take_signal))
            try:
                return super().train(*args, **kwargs)
            finally:
                self.pop_callback(callback)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs.update(figures_to_log(self.model))
        super().log(logs, *args, **kwargs)

    def call_model_init(self, trial: Any = None) -> Any:
        with reading_nothing():
            model = self._with_weights(super().call_model_init(trial))
        if not self._is_built:
            return model
        self._move_model_to_device(model, self.args.device)
        return self._compiled(model, self._options)

    def compute_loss_context_manager(self) -> Any:
        stack = contextlib.ExitStack()
        stack.enter_context(super().compute_loss_context_manager())
        if self._joins_rows:
            stack.enter_context(self.model.register_forward_hook(self._as_share, with_kwargs=True))
        return stack

    def _as_share(self, _model: nn.Module, args: Any, kwargs: Mapping[str, Any], outputs: Any) -> Any:
        return as_share(self._runner, self._runner.model, args, kwargs, outputs)

    def _prepare_inputs(self, inputs: Any) -> Any:
        generates = getattr(self.args, "predict_with_generate", False) and not self.model.training
        tokenizer = getattr(self.data_collator, "tokenizer", self.processing_class)
        pads_left = getattr(getattr(self.data_collator, "tokenizer", None), "padding_side", "") == "left"
        prefers_left = pads_left or (generates and not self.model.config.is_encoder_decoder)
        if self._joins_rows and isinstance(inputs, Mapping):  # a trainer that generates gets a list of prompts
            inputs = to_one_length(inputs, self._runner.world, pad_id_of(self.model, tokenizer), prefers_left)
        return super()._prepare_inputs(inputs)

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, *args: Any, **kwargs: Any
    ) -> Any:
        """As in TRL's trainers that sample, with all ranks' rows padded to the longest.

        The padding is on the right, where it changes no position, and its scores are dropped.
        """
        score = super()._get_per_token_logps_and_entropies  # type: ignore[misc]
        if not self._joins_rows:
            return score(model, input_ids, attention_mask, logits_to_keep, *args, **kwargs)
        length = input_ids.size(1)
        missing = max(self._runner.world.sync("padding the samples", length)[0].distinct) - length
        for name, x in kwargs.items():
            if x is not None and name.endswith(("type_ids", "sampling_mask")):
                kwargs[name] = padded_right(x, missing, -1 if name == "sampling_mask" else 0)
        ids, mask = (padded_right(x, missing, 0) for x in (input_ids, attention_mask))
        found = score(model, ids, mask, logits_to_keep + missing, *args, **kwargs)
        return tuple(x[:, :logits_to_keep] if x is not None and x.ndim else x for x in found)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        save(Path(output_dir, _FOLDER), self.model, self._plain_optimizer(), scheduler=self.lr_scheduler)

    def _load_from_checkpoint(self, checkpoint: str, *args: Any) -> None:
        """Load the model. A checkpoint without autopar's folder is read as the base class would read it."""
        if Path(checkpoint, _FOLDER).exists():
            self._load(checkpoint)
            return
        with whole_parameters(self._runner, keeps=True, writes_back=True):
            super()._load_from_checkpoint(checkpoint, *args)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None and Path(checkpoint, _FOLDER).exists():
            self._load(checkpoint, self._plain_optimizer(), scheduler=self.lr_scheduler)
        else:
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load(self, checkpoint: str, optimizer: Any = None, **extras: Any) -> None:
        """As under the base class, all ranks get the first one's buffers."""
        load(Path(checkpoint, _FOLDER), self.model, optimizer, **extras)
        if ddp := ddp_of(self.model):
            ddp.broadcast_state(shares_buffers=True)

    def _load_best_model(self) -> None:
        with keeping_random_state():
            self._load_from_checkpoint(str(self.state.best_model_checkpoint))

    def _plain_optimizer(self) -> Any:
        return getattr(self.optimizer, "optimizer", self.optimizer)


def _without_ddp(accelerator: Any) -> None:
    """Have a trainer's accelerator wrap and unwrap a compiled model as it would a plain one, but not in torch's DDP."""
    prepare, unwrap = accelerator.prepare_model, accelerator.unwrap_model

    def prepare_model(model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False) -> Any:
        prepared = prepare(model, device_placement, evaluation_mode or runner_of(model) is not None)
        return prepared if evaluation_mode or ddp_of(model) is None else wrapped(model)

    accelerator.prepare_model = prepare_model
    accelerator.unwrap_model = lambda model, *args, **kwargs: unwrap(unwrapped(model), *args, **kwargs)


def _has_other_parameters(runner: Runner) -> bool:
    """Than when it was compiled, as after a trainer has added an adapter."""
    return set(map(id, runner.model.parameters())) != set(map(id, runner.store.parameters))


def _options_of(runner: Runner, joins_rows: bool) -> dict[str, Any]:
    """Those that compile another model as this one was."""
    options = {name: item for name, item in asdict(runner.options).items() if (name, item) != ("outputs", "auto")}
    return options | {
        "mesh": runner.settings.mesh,
        "hardware": runner.settings.hardware,
        "batch": "local" if joins_rows else None,
    }


class Trainer(_Adapted):
    """`adapt(transformers.Trainer)`."""
