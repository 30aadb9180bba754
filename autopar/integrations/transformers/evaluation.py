"""A trainer's evaluation. Where the ranks' rows are joined, the samples that fill the last batch count in no loss."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from accelerate.utils import find_batch_size

from autopar.frontend.lowerings.autocast import map_tensors
from autopar.integrations.frameworks import ddp_of
from autopar.integrations.transformers.batches import IGNORED, first_rows
from autopar.integrations.transformers.decoding.call import intercepting
from autopar.runtime.losses import loss_in, with_loss
from autopar.runtime.module import runner_of
from autopar.runtime.runner import Runner
from autopar.runtime.whole import whole_parameters


class Evaluating(transformers.Trainer):  # type: ignore[misc]
    """The part of an adapted trainer that evaluates. Its model is a compiled one."""

    model: Any
    _evaluated: Any = None
    """The loader of the latest evaluation."""

    @property
    def _runner(self) -> Runner:
        return self.model._autopar_runner  # type: ignore[no-any-return]

    @property
    def _joins_rows(self) -> bool:
        """Whether the ranks' rows are one batch to the model. Otherwise all is as under DDP."""
        return runner_of(self.model) is not None and ddp_of(self.model) is None

    @property
    def _has_own_loss(self) -> bool:
        return type(self).compute_loss is not transformers.Trainer.compute_loss

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """An `evaluator`, as sentence-transformers has, calls the model on one rank alone. So each gets a whole one."""
        self._evaluated = dataloader
        if getattr(self, "evaluator", None) is None:
            return super().evaluation_loop(dataloader, *args, **kwargs)
        with whole_parameters(self._runner, keeps=True, device=self.args.device):
            return super().evaluation_loop(dataloader, *args, **kwargs)

    def prediction_step(self, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any) -> Any:
        """Accelerate fills the last batch with samples that it has served before. They must not count in the loss."""
        step = functools.partial(super().prediction_step, model)
        state, size = self.accelerator.gradient_state, self.args.eval_batch_size
        if not (self._joins_rows and state.end_of_dataloader and 0 < state.remainder < size * self.args.world_size):
            return step(inputs, prediction_loss_only, *args, **kwargs)
        count = min(size, max(0, state.remainder - size * self.args.process_index))
        is_models_loss = not self._has_own_loss and self.label_smoother is None and self.compute_loss_func is None
        if self._has_own_loss or not (is_models_loss or self._get_num_items_in_batch([inputs], self.args.device)):
            return self._step_by_rank(step, count, inputs, prediction_loss_only, *args, **kwargs)
        loss, *rest = step(dict(inputs), prediction_loss_only, *args, **kwargs)
        if loss is not None and is_models_loss:
            loss = step(self._first_samples(inputs, count), True)[0]
        elif loss is not None:  # it is divided by all ranks' count of labels
            labels = torch.cat([inputs["labels"][:count], torch.full_like(inputs["labels"][count:], IGNORED)])
            loss = self.accelerator.reduce(step({**inputs, "labels": labels}, True)[0], "mean")
        return loss, *rest

    def _step_by_rank(self, step: Callable[..., Any], count: int, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Each rank's loss is the mean over its `count` samples, and the loop weighs it by that number.

        Code that computes a loss may gather its rows, so the ranks always run equally many. If one has only some
        samples of its own, all run that many once more.
        """
        size = self.args.eval_batch_size
        full_ranks, some = divmod(self.accelerator.gradient_state.remainder, size)
        with self._counting_rows(count == size or not full_ranks):
            loss, *rest = step(dict(inputs), *args, **kwargs)
        if some and loss is not None:
            logged = copy.deepcopy({name: item for name, item in vars(self).items() if name == "_metrics"})  # TRL's
            with self._counting_rows(count == some):
                fewer = step(self._first_samples(inputs, some), True)[0]
            vars(self).update(logged)
            loss = fewer if count == some else loss
        return loss, *rest

    @contextlib.contextmanager
    def _counting_rows(self, counts: bool) -> Iterator[None]:
        """Meanwhile a loss inside the model is a mean over the rows of the ranks on which this `counts`."""

        def again(model: Any, args: Any, kwargs: Any, outputs: Any) -> Any:
            if self._runner.is_bypassed or loss_in(outputs) is None:
                return outputs
            args, kwargs = map_tensors((args, kwargs), lambda x: x if counts or not x.ndim else x[:0])
            return with_loss(outputs, loss_in(model.forward(*args, **kwargs)))

        hook = self.model.register_forward_hook(again, with_kwargs=True)
        with hook, intercepting(self, "_get_num_items_in_batch", lambda *_: None):
            yield

    def _first_samples(self, inputs: dict[str, Any], count: int) -> Any:
        """A collator may make several rows of a sample, as DPO's does, or one of all. It then runs again."""
        size, loader = self.args.eval_batch_size, self._evaluated
        if not count or find_batch_size(inputs) == size:
            return first_rows(inputs, find_batch_size(inputs), count)
        *_, indices = loader.batch_sampler
        return loader.collate_fn([loader.dataset[index] for index in indices[:count]])
