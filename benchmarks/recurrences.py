"""Step times of recurrent models in one process, beside plain PyTorch.

    python benchmarks/recurrences.py [lstm] [gru] [packed] [scan] [--vocab WORDS]

The first three train a language model on batches whose lengths change at every step. From the tenth step on the two
set-ups take turns, and the figure is the ratio of their CPU times. `scan` times Mamba-2's scan alone, in both
passes, against transformers' reference. step_time.py has a whole Mamba-2 on two ranks.
"""

import argparse
import copy
import functools
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import autopar
from autopar.ops.scans.operators import Scan, ssd_scan

HIDDEN, ROWS = 256, 20


class LanguageModel(nn.Module):
    def __init__(self, kind: type[nn.RNNBase], packs: bool, vocab: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocab, HIDDEN), nn.Linear(HIDDEN, vocab)
        self.layers, self.packs = kind(HIDDEN, HIDDEN, 2, batch_first=True), packs

    def forward(self, ids: Tensor, lengths: Tensor) -> Tensor:
        x = self.embedding(ids)
        if self.packs:
            packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
            x = pad_packed_sequence(self.layers(packed)[0], batch_first=True, total_length=ids.size(1))[0]
        else:
            x = self.layers(x)[0]
        return F.cross_entropy(self.head(x).flatten(0, 1), ids.flatten())


def seconds(run: Callable[[], object]) -> float:
    start = time.process_time()
    run()
    return time.process_time() - start


def layers(kind: type[nn.RNNBase], packs: bool, vocab: int) -> str:
    plain = LanguageModel(kind, packs, vocab)
    models = [autopar.compile(copy.deepcopy(plain)), plain]
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in models]

    def step(index: int, *batch: Tensor) -> None:
        models[index](*batch).backward()
        optimizers[index].step()
        optimizers[index].zero_grad()

    times = []
    for length in (35, 31, 40, 22, 38, 27, 33, 25, 36, 29, 34, 21, 39, 24, 37, 30, 26, 32, 28):
        batch = torch.randint(vocab, (ROWS, length)), torch.randint(length // 2, length + 1, (ROWS,))
        order = (0, 1) if len(times) % 2 else (1, 0)  # the first at a new length has oneDNN build its kernels
        taken = {index: seconds(functools.partial(step, index, *batch)) for index in order}
        times.append((taken[0], taken[1]))
    ratio = sum(ours for ours, _ in times[9:]) / sum(theirs for _, theirs in times[9:])
    return f"{ratio:.2f}x plain PyTorch's time; the first nine steps took {sum(x for x, _ in times[:9]):.0f} s"


def scan(_vocab: int) -> str:
    from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan

    lines = []
    for length in (1024, 2048):
        shapes = [(2, length, 8, 64), (2, length, 8), (8,), (2, length, 1, 128), (2, length, 1, 128)]
        x, dt, A, B, C = (torch.rand(shape, requires_grad=True) for shape in shapes)
        runs = [
            lambda: Scan.apply(ssd_scan, x, dt / 8, -A, B, C, None)[0].sum().backward(),  # noqa: B023
            lambda: mamba2_chunk_scan(x, dt / 8, -A, B, C, 256).sum().backward(),  # noqa: B023
        ]
        ratio = statistics.median(seconds(runs[1]) / seconds(runs[0]) for _ in range(5))
        lines.append(f"{length} tokens: {ratio:.1f}x as fast as the reference")
    return "; ".join(lines)


CASES: dict[str, Callable[[int], str]] = {
    "lstm": functools.partial(layers, nn.LSTM, False),
    "gru": functools.partial(layers, nn.GRU, False),
    "packed": functools.partial(layers, nn.LSTM, True),
    "scan": scan,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--vocab", type=int, default=2000)
    args = parser.parse_args()
    torch.set_num_threads(1)
    for name in args.cases:
        torch.manual_seed(0)
        print(f"{name}: {CASES[name](args.vocab)}", flush=True)


if __name__ == "__main__":
    main()
