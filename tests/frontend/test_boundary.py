"""What a call shares with the script around it: memory, objects, output, and what lies outside Python."""

import contextlib
import copy
import dataclasses
import io
import logging
import operator
import os
import sys
import threading
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import rich
import torch
import tqdm
from torch import nn
from torch.utils.checkpoint import checkpoint

import autopar
from tests.models import Lambda
from tests.parity import SLOW_CHIPS, whole

LOG = logging.getLogger("tests.boundary")
VARIABLE = "scale_of_the_test"


def net(m, x):
    return m.b(m.a(x).tanh())


def rows(seed=0, count=6):
    return torch.randn(count, 8, generator=torch.Generator().manual_seed(seed)) + torch.arange(count)[:, None] / 4


def gradients(model):
    return [None if p.grad is None else whole(p.grad) for p in model.parameters()]


def compare(forward, script, compiles=True, options=None, **attributes):
    """Run the script on a compiled model and on its twin. Both must return the same."""
    torch.manual_seed(0)
    plain = Lambda(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 4), **attributes)
    compiled = autopar.compile(copy.deepcopy(plain), backend="eager", hardware=SLOW_CHIPS, **options or {})
    ours, theirs = script(compiled), script(plain)
    if isinstance(theirs, str):
        assert ours == theirs
    else:
        torch.testing.assert_close(ours, theirs)
    if compiles:
        assert compiled.plan and not compiled.plan.plain


def test_the_models_own_dict_and_the_callers_are_returned_themselves():
    def forward(m, batch):
        m.memory["h"] = batch["out"] = net(m, batch["x"]).detach() + m.memory.get("h", 0)
        return batch, m.memory

    def script(model):
        found = []
        for step in range(5):
            result, memory = model(batch := {"x": rows(step)})
            assert result is batch and memory is model.memory
            found.append(result["out"])
            if step == 1:
                memory.clear()
            if step == 3:
                model.memory = dict(memory)
        return found

    compare(forward, script, memory={})


def test_each_call_stores_its_own_record():
    def forward(m, x):
        m.history.append({"rows": len(x), "notes": []})
        return net(m, x)

    def script(model):
        for step in range(3):
            model(rows())
            model.history[-1]["notes"].append(step)
        return repr(model.history)

    compare(forward, script, history=[])


def test_assigning_the_value_that_is_there_counts_in_other_calls():
    def forward(m, x, is_smooth):
        m.shape, m.used, m.table = x.shape, (torch.relu, torch.tanh)[is_smooth], m.tables[is_smooth]
        setattr(m.a, "".join("fresh"), False)
        return net(m, x)

    def script(model):
        found = []
        for step in range(5):
            model(rows(0, 6 - step % 2), step % 2)
            found.append((model.shape, model.used.__name__, model.table, model.a.fresh))
            model.a.fresh = True
        return repr(found)

    compare(forward, script, tables=([1], [2]))


def test_what_forward_prints_and_logs_is_each_calls_own(caplog):
    def forward(m, x):
        out = net(m, x)
        if not m.has_begun:
            m.has_begun = True
            print("begins")
        print(f"{len(x)} rows, mean {out.mean().item():.2f}", x.shape, f"{out.max():.1f}", x[0, :2].round(), sep="|")
        LOG.info("largest %.2f of %s", out.max().item(), x.shape)
        return out

    def script(model):
        caplog.clear()
        with contextlib.redirect_stdout(io.StringIO()) as text:
            for step, count in enumerate((6, 6, 4, 5, 7)):
                with caplog.at_level(logging.INFO if step else logging.ERROR, LOG.name):
                    model(rows(step, count))
        return text.getvalue() + repr([(x.getMessage(), x.lineno) for x in caplog.records if x.name == LOG.name])

    compare(forward, script, has_begun=False)


def test_a_file_gets_a_line_from_each_call():
    def script(model):
        for _ in range(3):
            model(rows())
        return model.log.getvalue()

    compare(lambda m, x: net(m, x) * m.log.write("called\n"), script, compiles=False, log=io.StringIO())


def test_what_forward_does_before_it_raises_stays_done():
    def forward(m, x):
        m.seen += 1
        if x.isnan().any():
            raise ValueError("a bad batch")
        return net(m, x)

    def script(model):
        for _ in range(3):
            model(rows())
            with pytest.raises(ValueError, match="a bad batch"):
                model(rows() * torch.nan)
        return model.seen

    compare(forward, script, seen=torch.zeros(()))


def test_the_environment_a_file_and_a_threads_own_data_are_read_at_each_call(tmp_path, monkeypatch):
    local, path = threading.local(), tmp_path / "shift.npy"

    def shift():
        return torch.from_numpy(np.load(path))

    def forward(m, x):
        return net(m, x) * float(os.environ.get(VARIABLE, 1)) * getattr(local, "scale", 5)

    def script(model):
        found = []
        for step in range(3):
            monkeypatch.setenv(VARIABLE, str(step + 1))
            np.save(path, np.full(8, step, np.float32))
            local.scale = 2
            found.append(model(rows()))
        with ThreadPoolExecutor(1) as pool:
            return found, pool.submit(model, rows()).result()

    compare(forward, script)
    compare(lambda m, x: net(m, x + shift()), script, compiles=False)


def test_the_hook_of_a_weight_that_gets_no_gradient_does_not_run():
    def script(model):
        seen = []
        model.b.weight.register_hook(lambda grad: seen.append(grad.shape[0]) or -grad)
        for port in (0, 1, 0):
            model(rows())[port].sum().backward()
        return seen, gradients(model)

    compare(lambda m, x: (m.a(x), m.b(x)), script)


def test_a_reentrant_checkpoint_in_a_plain_function():
    def forward(m, x):
        return checkpoint(m.b, m.a(x), use_reentrant=True) * float(np.abs(x.numpy()).max())

    compare(forward, lambda model: (model(rows()).sum().backward(), gradients(model)), compiles=False)


def test_an_argument_that_forward_adds_to_gets_its_history():
    def script(model):
        out = model(x := rows())
        (out.square().sum() + x.square().sum()).backward()
        return x, gradients(model)

    compare(lambda m, x: net(m, x.add_(m.a.bias)), script)


def test_a_list_that_is_stored_and_returned_is_one_and_so_is_a_part_of_an_argument():
    def forward(m, batch):
        m.losses = [net(m, batch["x"]).mean()]
        return m.losses, batch["notes"]

    def script(model):
        for step in range(2):
            losses, notes = model(batch := {"x": rows(step), "notes": {}})
            assert losses is model.losses and notes is batch["notes"]
            losses[0].backward()
        return gradients(model)

    compare(forward, script)


def test_each_call_warns_and_a_message_that_is_kept_has_its_value():
    def warns(m, x):
        warnings.warn(f"the largest is {x.max().item():.2f}", stacklevel=1)
        return net(m, x)

    def keeps(m, x):
        info = m.notes.append
        info(f"{net(m, x).max().item():.2f}")

    def script(model):
        with warnings.catch_warnings(record=True) as found:
            warnings.simplefilter("always")
            for step in range(3):
                model(rows(step))
        return repr((model.notes, [str(x.message) for x in found if x.filename == __file__]))

    compare(warns, script, notes=[])
    compare(keeps, script, compiles=False, notes=[])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_module_is_refused():
    with pytest.raises(autopar.CaptureError, match="1 is a TorchScript module"):
        autopar.compile(nn.Sequential(nn.Linear(8, 8), torch.jit.script(nn.Linear(8, 8))))


def stepped(model, *args, **kwargs):
    model.zero_grad()
    (out := model(*args, **kwargs)).square().sum().backward()
    return out, gradients(model)


def test_the_model_sees_its_keywords_in_the_callers_order():
    def forward(m, **features):
        return net(m, torch.cat(list(features.values()), 1))

    user, item = rows().split([3, 5], 1)
    compare(forward, lambda model: [stepped(model, user=user, item=item), stepped(model, item=item, user=user)])


@dataclasses.dataclass
class Task:
    calls: list
    weight: float = 1.0


UNSET, MAIN_TASK = object(), Task([])


def is_main(task):
    return task is MAIN_TASK


def test_an_argument_that_the_model_holds_too_is_itself():
    def forward(m, x, task, scale):
        if task is m.task:
            task.calls.append(len(x))
        return net(m, x) * (2 if task is m.task else 1) * (1 if scale is UNSET else 5) * task.weight

    def script(model):
        found = [stepped(model, rows(), task, UNSET) for task in (model.task, Task([]), model.task)]
        model.task.weight = 3.0
        return found, stepped(model, rows(), model.task, None), model.task.calls

    def from_afar(model):
        return [stepped(model, rows(), task) for task in (MAIN_TASK, Task([]), MAIN_TASK)]

    compare(forward, script, task=Task([]))
    compare(lambda m, x, task: net(m, x) * (1 + m.helpers.is_main(task)), from_afar, helpers=Helpers())


class Helpers:
    def is_main(self, task):
        return is_main(task)


def test_no_fake_tensor_leaves_in_a_closure():
    def returns(m, x):
        hidden = m.a(x)
        return lambda scale: m.b(hidden * scale)

    def reports(m, x, report):
        report(m.a(x).detach())
        return net(m, x)

    def collect(model):
        seen = []
        return [stepped(model, rows(step), lambda x: seen.append(2 * x)) for step in range(2)], seen

    compare(returns, lambda model: stepped_through(model, model(rows())(0.5)), compiles=False)
    compare(reports, collect)

    def stores(m, x):
        hidden = m.a(x)
        m.losses.append(lambda: m.b(hidden))

    def later(model):
        model(rows(0)), model(rows(1))
        return stepped_through(model, sum(loss() for loss in model.losses))

    def returns_method(m, x):
        return torch.distributions.Normal(net(m, x), 1, validate_args=False).log_prob

    compare(stores, later, compiles=False, losses=[])
    compare(returns_method, lambda model: stepped_through(model, model(rows())(rows()[:, :4])), compiles=False)


def stepped_through(model, out):
    out.square().sum().backward()
    return out, gradients(model)


def test_a_stored_record_shares_what_was_there_before():
    def forward(m, x):
        m.last = {"out": net(m, x), "notes": m.notes}

    def script(model):
        for step in range(3):
            model(rows(step))
            assert model.last["notes"] is model.notes
        return model.last["out"]

    compare(forward, script, notes=[])


def test_the_compiled_models_class_makes_plain_models_and_passes_on_its_attributes():
    class Scaled(nn.Sequential):
        scale = 1.0

        def forward(self, x):
            return super().forward(x) * self.scale

    plain = Scaled(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    model = autopar.compile(copy.deepcopy(plain), backend="eager", hardware=SLOW_CHIPS)
    model(rows())
    assert type(model[:2]) is type(type(model)()) is Scaled
    torch.testing.assert_close(model[:2](rows()), plain[:2](rows()))
    type(model).scale = 3.0
    torch.testing.assert_close(model(rows()), 3 * nn.Sequential(*plain)(rows()))


def imported(_):
    from settings_of_the_test import weight

    return weight


@pytest.mark.parametrize(
    "read",
    [
        imported,
        lambda m: getattr(m.settings, "WEIGHT".lower()),
        lambda m: sum(sum(x.values()) for x in dataclasses.asdict(m.task).values() if isinstance(x, dict)),
        lambda m: operator.attrgetter("inner.weight")(m.task),
    ],
)
def test_a_setting_is_followed_however_it_is_reached(read, monkeypatch):
    settings = types.ModuleType("settings_of_the_test")
    monkeypatch.setitem(sys.modules, settings.__name__, settings)
    outer, inner = (dataclasses.make_dataclass("Group", [name]) for name in ("inner", "weight"))
    inner.__module__ = __name__

    def script(model):
        model.settings, model.task, found = settings, outer(inner(0.0)), []
        for weight in (1.0, 2.0, 3.0):
            settings.weight = model.task.inner.weight = weight
            found.append(stepped(model, rows()))
        return found

    compare(lambda m, x: net(m, x) * read(m), script)


def test_torchs_settings_are_read_and_set_at_each_call():
    def forward(m, x):
        torch.set_float32_matmul_precision("high" if m.training else "highest")
        return net(m, x) * (1 + torch.are_deterministic_algorithms_enabled())

    def script(model):
        found = []
        try:
            for training, is_deterministic in [(True, False), (True, True), (False, False), (True, False)]:
                torch.use_deterministic_algorithms(is_deterministic)
                found.append((model.train(training)(rows()), torch.get_float32_matmul_precision() == "high"))
        finally:
            torch.use_deterministic_algorithms(False)
            torch.set_float32_matmul_precision("highest")
        return found

    compare(forward, script)


def test_a_write_through_from_numpy_reaches_the_array():
    def forward(m, x):
        torch.from_numpy(m.usage[2:]).add_(net(m, x).detach().sum(0))

    compare(forward, lambda m: [m(rows(i)) or m.usage.copy() for i in range(2)], False, usage=np.zeros(6, np.float32))


def through_a_library(m, x):
    tqdm.tqdm.write("forward")
    return net(m, x)


def through_a_buffer(m, x):
    rich.print(f"mean {x.mean().item():.3f}")
    return net(m, x)


def padded_and_cut(m, x):
    print(f"{x.mean().item():.3f}".rjust(10), str(x.max().item())[:4], "%9s" % x.min().item())  # noqa: UP031
    return net(m, x)


def silenced(m, x):
    with contextlib.redirect_stdout(None):
        print("unseen")
    return net(m, x)


def with_extra_fields(m, x):
    LOG.warning("rows", extra={"largest": x.max().item()})
    return net(m, x)


@pytest.mark.parametrize("forward", [through_a_library, through_a_buffer, padded_and_cut, silenced, with_extra_fields])
def test_other_ways_to_write_a_message(forward):
    def script(model):
        LOG.addHandler(handler := logging.StreamHandler(text := io.StringIO()))
        handler.setFormatter(logging.Formatter("%(message)s %(largest)s"))
        try:
            with contextlib.redirect_stdout(text):
                for step in range(4):
                    model(rows(step))
        finally:
            LOG.removeHandler(handler)
        return text.getvalue()

    compare(forward, script, compiles=forward is with_extra_fields)


def test_sampling_from_probabilities_that_are_not_finite_raises():
    model = autopar.compile(Lambda(lambda _, p: torch.multinomial(p, 1)), backend="eager", hardware=SLOW_CHIPS)
    assert model(torch.eye(3)).flatten().tolist() == [0, 1, 2]
    with pytest.raises(RuntimeError, match="multinomial"):
        model(torch.eye(3) / 0)
