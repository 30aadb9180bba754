"""A pool of ranks on 127.0.0.1 that tests share, since starting one takes seconds."""

import datetime
import gc
import multiprocessing
import os
import time
import traceback

import torch
import torch.distributed as dist

TIMEOUT = 240
PRELOADED = """autopar.cli.main hypothesis peft pytest torch._inductor.compile_fx torch.distributed.checkpoint
transformers.models.gpt2.modeling_gpt2 transformers.models.llama.modeling_llama""".split()
multiprocessing.set_forkserver_preload(PRELOADED)


class Ranks:
    def __init__(self, size, start="forkserver", backend="gloo"):
        """Only with `start="spawn"` do the ranks import everything anew, under the current environment."""
        self.size, self._backend, self._context = size, backend, multiprocessing.get_context(start)
        self._workers = []

    def run(self, function, *args, **kwargs):
        """Call a module-level function on every rank, and return each rank's result."""
        if not self._workers:
            self._start()
        for _, pipe in self._workers:
            pipe.send((function, args, kwargs))
        answers, deadline = {}, time.monotonic() + TIMEOUT
        while len(answers) < self.size and time.monotonic() < deadline:
            pipes = [pipe for _, pipe in self._workers if pipe not in answers]
            for pipe in multiprocessing.connection.wait(pipes, timeout=1):
                try:
                    answers[pipe] = pipe.recv()
                except (EOFError, ConnectionError):
                    self.close()
                    raise AssertionError("a rank died") from None
                if answers[pipe][0]:  # the others may be waiting for this one
                    deadline = min(deadline, time.monotonic() + 3)
        errors = [error for error, _ in answers.values() if error]
        if len(answers) < self.size or len(set(errors)) > 1 or 0 < len(errors) < self.size:
            self.close()
            raise AssertionError(errors[0] if errors else "a rank did not answer")
        if errors:
            raise AssertionError(errors[0])
        return [answers[pipe][1] for _, pipe in self._workers]

    def close(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers = []

    def _start(self):
        context = self._context
        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            place = (rank, self.size, self._store.port, self._backend)
            process = context.Process(target=_serve, args=(*place, theirs), daemon=True)
            process.start()
            theirs.close()
            self._workers.append((process, ours))


def collect_seldom():
    """Otherwise the collector, and each `compile`, goes over all that torch has imported."""
    gc.freeze()
    gc.set_threshold(50_000)


def _take_gpu(rank, size):
    """NCCL refuses two ranks on one GPU of a host. So ranks that share one pose as hosts, which talk over sockets."""
    os.environ.update(LOCAL_RANK=str(rank), NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    if torch.cuda.device_count() < size:
        os.environ["NCCL_HOSTID"] = f"rank{rank}"
    torch.backends.cudnn.allow_tf32 = False
    torch.cuda.set_device(device := torch.device("cuda", rank % torch.cuda.device_count()))
    return device


def _serve(rank, size, port, backend, pipe):
    collect_seldom()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TORCHINDUCTOR_COMPILE_THREADS="1")
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=TIMEOUT)
    store = dist.TCPStore("127.0.0.1", port, timeout=timeout)
    device = _take_gpu(rank, size) if backend == "nccl" else None
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout, device_id=device)
    while True:
        try:
            function, args, kwargs = pipe.recv()
        except EOFError:
            return
        torch.manual_seed(0)
        try:
            pipe.send((None, function(*args, **kwargs)))
        except BaseException:  # pytest's own failures are no Exceptions
            pipe.send((traceback.format_exc(), None))
