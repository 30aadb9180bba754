"""A signal to one rank stops all at one step, from which they resume."""

import multiprocessing
import os
import signal
import time

import lightning
import pytest
import torch
import torch.distributed as dist
import transformers

import autopar
from tests.frameworks import OPTIONS, assert_same_weights, fresh_ranks, weights
from tests.models import VOCAB, Stack, llama
from tests.ranks import Ranks

on_two = pytest.fixture(scope="module")(fresh_ranks)


def signal_on_rank_1(number=signal.SIGTERM):
    if dist.get_rank() == 1:
        os.kill(os.getpid(), number)


def loop(folder):
    """As torchrun does, the signal goes to the rank's whole process group."""
    os.setsid()
    multiprocessing.current_process().daemon = False  # so that it may have workers
    multiprocessing.set_start_method("fork", force=True)
    seen = []
    signal.signal(signal.SIGTERM, lambda *_: seen.append("the script's handler"))
    model = autopar.compile(Stack(), batch="local", **OPTIONS)
    loaders = [torch.utils.data.DataLoader(torch.randn(40, 8), 2, num_workers=1) for _ in range(2)]
    early = iter(loaders[0])
    assert not autopar.should_stop()
    late = iter(loaders[1])
    for step, batches in enumerate(zip(early, late, strict=True)):
        model(torch.cat(batches)).sum().backward()
        if (step, dist.get_rank()) == (2, 1):
            os.killpg(os.getpid(), signal.SIGTERM)
        if autopar.should_stop():
            break
    assert len(list(early)) == len(list(late)) == 17
    autopar.save(folder, model, step=step)

    (child := multiprocessing.Process(target=time.sleep, args=(60,))).start()
    while child.is_alive():
        os.kill(child.pid, signal.SIGUSR1)
        child.join(0.1)
    assert child.exitcode == -signal.SIGUSR1
    return autopar.load(folder, model)["step"], autopar.should_stop(), len(seen)


def test_sigterm_to_one_rank_and_its_loaders_workers(tmp_path):
    ranks = Ranks(2)
    try:
        assert ranks.run(loop, tmp_path) == [(2, True, 0), (2, True, 1)]
    finally:
        ranks.close()


def uneven():
    model = autopar.compile(Stack(), batch="local", **OPTIONS)
    with dist.algorithms.Join([model]):
        for step in range(10 if dist.get_rank() else 1):
            model(torch.ones(2, 8)).sum().backward()
            if step == 2:
                signal_on_rank_1()
            if autopar.should_stop():
                break
    return step, autopar.should_stop()


def alone():
    before = autopar.should_stop()
    os.kill(os.getpid(), signal.SIGUSR1)
    return before, autopar.should_stop(), autopar.should_stop()


def test_a_rank_that_has_run_out_of_batches_learns_of_it_too():
    ranks = Ranks(2)
    try:
        assert ranks.run(uneven) == [(0, True), (2, True)]
    finally:
        ranks.close()


def test_one_process_without_a_model():
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        assert pool.apply_async(alone).get(60) == (False, True, True)
        pool.close()
        pool.join()


def with_trainer(folder, stop_at=None, resume=None):
    class Preempt(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            if state.global_step + 1 == stop_at:
                signal_on_rank_1()

    rows = [dict.fromkeys(("input_ids", "labels"), row) for row in torch.randint(VOCAB, (16, 4))]
    settings = {"max_steps": 4, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "use_cpu": True}
    settings |= {"optim": "sgd", "learning_rate": 0.5, "save_strategy": "no", "disable_tqdm": True, "report_to": []}
    trainer = autopar.huggingface.adapt(transformers.Trainer, **OPTIONS)(
        llama(num_hidden_layers=1), transformers.TrainingArguments(folder, **settings), None, rows, callbacks=[Preempt]
    )
    steps = trainer.train(resume).global_step
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    return steps, weights(trainer.model)


def test_a_trainer_saves_stops_and_resumes(on_two, tmp_path):
    _, wanted = on_two(with_trainer, tmp_path)
    assert on_two(with_trainer, tmp_path, 2)[0] == 2
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-2"]
    steps, found = on_two(with_trainer, tmp_path, None, True)
    assert steps == 4
    assert_same_weights(found, wanted)


class Module(lightning.LightningModule):
    def __init__(self, stop_at):
        super().__init__()
        self.network, self.stop_at = Stack(), stop_at

    def training_step(self, batch):
        if self.global_step + 1 == self.stop_at:
            self.stop_at = signal_on_rank_1(signal.SIGUSR1)
        return self.network(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def with_lightning(folder, stop_at=None, resume=None):
    module, data = Module(stop_at), torch.utils.data.DataLoader(torch.randn(1, 8).expand(32, 8), 2)
    settings = {"accelerator": "cpu", "devices": 2, "max_steps": 4, "accumulate_grad_batches": 2, "logger": False}
    settings |= {"enable_checkpointing": False, "enable_progress_bar": False, "default_root_dir": folder}
    trainer = lightning.Trainer(strategy=autopar.lightning.Strategy(**OPTIONS), **settings)
    try:
        trainer.fit(module, data, ckpt_path=resume)
    except SystemExit:
        assert stop_at
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
    return trainer.global_step, weights(module)


def test_lightning_saves_stops_and_resumes(on_two, tmp_path):
    _, wanted = on_two(with_lightning, tmp_path)
    assert on_two(with_lightning, tmp_path, 2)[0] == 2
    steps, found = on_two(with_lightning, tmp_path, None, "hpc")
    assert steps == 4
    assert_same_weights(found, wanted)
