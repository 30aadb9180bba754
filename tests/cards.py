"""Running the code that a GPU would get on CPU tensors, with real values. Triton's interpreter runs the kernels."""

import contextlib
import dataclasses
import os
from unittest import mock

import autopar
from autopar.distributed.world import join, place_on
from autopar.ops import autotune
from tests.ranks import Ranks


def interpreters(size):
    """Triton reads the variable when it is imported, so the kernels run in other processes."""
    ranks = Ranks(size, "spawn")
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        ranks.run(int)
    yield lambda *args, **kwargs: ranks.run(*args, **kwargs)[0]
    ranks.close()


@contextlib.contextmanager
def as_on_a_gpu(kernels_win=True, record=None):
    """Inductor's part runs as it was traced. Without a stand-in to `record` them, there are no CUDA graphs."""

    def join_cards(*args):
        world = join(*args)
        place = place_on(world.device_mesh) if world.device_mesh else world.place  # gloo's groups, for NCCL's
        return dataclasses.replace(world, place=dataclasses.replace(place, device="cuda"))

    def uncompiled(module, _):
        return lambda inputs: module(*inputs)

    with (
        mock.patch("autopar.api.join", join_cards),
        mock.patch.multiple(autopar._torch, compile_boxed=uncompiled, bytes_allocated_by=lambda _: 0),
        mock.patch("autopar.codegen.backend.cpu.matmuls.prefers_onednn", return_value=False),
        mock.patch("autopar.compiler.kernels.is_better", lambda *_: kernels_win),
        mock.patch("autopar.runtime.replay.record", record or mock.Mock(side_effect=RuntimeError)),
        mock.patch("torch.compile", lambda function, **_: function),
        mock.patch.object(autotune, "on_gpu", lambda _: True),
        mock.patch.dict(autotune._VERDICTS, clear=True),
    ):
        yield


def winning(name):
    """Make the way with this name the fastest wherever it is one, after the usual check that it is right."""
    ranking = autotune._ranking

    def rigged(ways, args, device, _clock):
        working = ranking(ways, args, device, None)
        assert name in working or name not in ways
        return sorted(working, key=lambda way: way != name)

    return mock.patch.object(autotune, "_ranking", rigged)
