import copy
import csv

import lightning
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar
from tests.frameworks import OPTIONS, assert_same_weights, fresh_ranks, weights
from tests.models import Stack

on_two = pytest.fixture(scope="module")(fresh_ranks)


class ThroughItsNetwork(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = Stack()

    def predict(self, x):
        return self.network(x)

    def training_step(self, batch):
        self.log("loss", loss := F.mse_loss(self.predict(batch[0]), batch[1]))
        return loss

    def validation_step(self, batch):
        self.log("validation", F.mse_loss(self.predict(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


class ThroughForward(ThroughItsNetwork):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 8)

    def forward(self, x):
        return self.head(self.network(x))

    def predict(self, x):
        return self(x)


class TimeFirst(ThroughItsNetwork):
    """Its inputs are a list, its batch norm is each rank's own, and it cannot be a graph when it validates."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(8)

    def forward(self, steps):
        if not self.training:
            torch.set_rng_state(torch.get_rng_state())
        states = self.network(torch.stack(steps)).cumsum(0)
        return self.norm(states.permute(1, 2, 0))[..., -1]

    def predict(self, x):
        return self([x, x.square(), x.flip(0)])


def run(kind, folder, is_ours, resume=None):
    module, data = kind(), torch.utils.data.DataLoader(list(torch.randn(12, 2, 8).unbind()), 2, collate_fn=pairs)
    trainer = lightning.Trainer(
        strategy=autopar.lightning.Strategy(**OPTIONS) if is_ours else "ddp",
        callbacks=lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
        accelerator="cpu",
        devices=2,
        max_epochs=2,
        gradient_clip_val=0.5,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(module, data, data, ckpt_path=resume)
    assert not is_ours or trainer.strategy.compiled.plan and module.network.blocks[0].up.weight.to_local().numel() == 64
    return weights(module) | trainer.validate(module, data, verbose=False)[0]


def pairs(rows):
    return torch.stack(rows).unbind(1)


@pytest.mark.parametrize("kind", [ThroughItsNetwork, ThroughForward, TimeFirst])
def test_it_trains_as_under_ddp_validates_saves_and_resumes(on_two, kind, tmp_path):
    wanted = on_two(run, kind, tmp_path / "ddp", False)
    assert_same_weights(on_two(run, kind, tmp_path / "ours", True), wanted)
    assert_same_weights(on_two(run, kind, tmp_path / "resumed", True, tmp_path / "ours/epoch=0.ckpt"), wanted)
    ours, theirs = (torch.load(tmp_path / name / "epoch=1.ckpt", weights_only=True) for name in ("ours", "ddp"))
    torch.testing.assert_close(ours["state_dict"], theirs["state_dict"])
    torch.testing.assert_close(ours["optimizer_states"][0]["state"], theirs["optimizer_states"][0]["state"])


class TwoOptimizers(lightning.LightningModule):
    """It also copies its network while that is compiled, and tests with a batch norm whose ranks' statistics differ."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.network = nn.Sequential(nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 8))

    def on_train_start(self):
        self.copies = [copy.deepcopy(self.network)]

    def training_step(self, batch):
        for optimizer in self.optimizers():
            self.zero_grad()
            self.manual_backward(F.mse_loss(self.network(batch[0]), batch[1]))
            optimizer.step()

    def test_step(self, batch):
        self.log("test", F.mse_loss(self.network(batch[0]), self.copies[0].eval()(batch[1])), sync_dist=True)

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=0.1) for part in (self.network[:2], self.network[2:])]


def fit_and_test(is_ours):
    module, data = TwoOptimizers(), torch.utils.data.DataLoader(list(torch.randn(16, 2, 8)), 4, collate_fn=pairs)
    strategy = autopar.lightning.Strategy(**OPTIONS) if is_ours else "ddp"
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(strategy=strategy, accelerator="cpu", devices=2, max_epochs=1, **quiet)
    trainer.fit(module, data)
    return trainer.test(module, data, verbose=False)[0] | weights(module)


def test_manual_optimization_and_a_test_after_it_are_as_under_ddp(on_two):
    assert_same_weights(on_two(fit_and_test, True), on_two(fit_and_test, False))


def logged(folder):
    data = torch.utils.data.DataLoader(list(torch.randn(36, 2, 8)), 2, collate_fn=pairs)
    logger = lightning.pytorch.loggers.CSVLogger(folder, name="", version="")
    quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "logger": logger, "log_every_n_steps": 3}
    strategy = autopar.lightning.Strategy(**OPTIONS)
    trainer = lightning.Trainer(strategy=strategy, accelerator="cpu", devices=2, max_epochs=1, **quiet)
    trainer.fit(ThroughItsNetwork(), data)


def test_the_metrics_are_logged_at_the_steps_of_the_loss(on_two, tmp_path):
    on_two(logged, tmp_path)
    rows = list(csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines()))

    def steps(name):
        return [int(row["step"]) for row in rows if row[name] and float(row[name]) > 0]

    assert steps("loss") == steps("autopar/predicted_step_time") == [2, 5, 8]
    assert steps("autopar/step_time")[-2:] == steps("autopar/mfu")[-2:] == [5, 8]
