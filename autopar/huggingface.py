"""Hugging Face's `Trainer`, for a model that was compiled with `batch="local"`."""

import contextlib
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.distributed.tensor import DTensor

from autopar.checkpoint.run import load, save
from autopar.errors import UsageError
from autopar.runtime.module import runner_of

_FOLDER = "autopar"
_PADDING = {"input_ids": 0, "attention_mask": 0, "token_type_ids": 0, "labels": -100}


class Trainer(transformers.Trainer):
    model: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        runner = runner_of(self.model)
        if runner is None or runner.options.batch != "local":
            raise UsageError("this Trainer takes a model from autopar.compile(model, batch='local')")
        if runner.world.size != self.args.world_size:
            raise UsageError("the Trainer has not joined the other ranks. On CPUs, pass use_cpu=True to its arguments.")
        self._world, accelerator = runner.world, self.accelerator
        self.args.average_tokens_across_devices = True  # the model's loss is the whole batch's
        accelerator.prepare_model = lambda model, *_, **__: model  # it must not be wrapped in DDP
        clip = accelerator.clip_grad_norm_
        accelerator.clip_grad_norm_ = lambda *args, **kwargs: _whole(clip(*args, **kwargs))

    def compute_loss_context_manager(self) -> Any:
        """`prepare_model` would have put autocast around the model."""
        stack = contextlib.ExitStack()
        stack.enter_context(self.accelerator.autocast())
        return stack

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Under DDP the loss is a rank's share, which Trainer multiplies by the ranks. The model's own is whole."""
        is_inside = "labels" not in inputs or (self.label_smoother is None and self.compute_loss_func is None)
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        if is_inside and self.model_accepts_loss_kwargs and num_items_in_batch is not None:
            loss = loss / self.accelerator.num_processes
        return (loss, outputs) if return_outputs else loss

    def _prepare_inputs(self, inputs: Any) -> Any:
        """A collator pads each rank's rows to their own longest. Where a mask allows it, they get one length."""
        inputs = super()._prepare_inputs(inputs)
        tensors = {name: x for name, x in inputs.items() if isinstance(x, Tensor) and x.ndim > 1}
        if "attention_mask" not in tensors or not tensors.keys() <= _PADDING.keys():
            return inputs
        lengths = map(max, zip(*self._world.gather_numbers([x.size(1) for x in tensors.values()]), strict=True))
        pairs = zip(tensors.items(), lengths, strict=True)
        return {**inputs, **{k: torch.constant_pad_nd(x, (0, n - x.size(1)), _PADDING[k]) for (k, x), n in pairs}}

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """The process that saves holds the whole model, in the CPU's memory."""
        state, copies = self.model.state_dict(keep_vars=True), {}
        for tensor in dict.fromkeys(state.values()):
            whole = _whole(tensor.detach())
            copies[tensor] = whole.cpu() if self.args.should_save else None

        def write() -> None:
            if self.args.should_save:
                self._save(output_dir, {name: copies[tensor] for name, tensor in state.items()})

        self._world.together(write)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        save(Path(output_dir, _FOLDER), self.model, self._optimizer(), scheduler=self.lr_scheduler)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        load(Path(resume_from_checkpoint, _FOLDER), self.model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            load(Path(checkpoint, _FOLDER), self.model, self._optimizer(), scheduler=self.lr_scheduler)

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(str(self.state.best_model_checkpoint))

    def _optimizer(self) -> Any:
        return getattr(self.optimizer, "optimizer", self.optimizer)


def _whole(x: Any) -> Any:
    return x.full_tensor() if isinstance(x, DTensor) else x
