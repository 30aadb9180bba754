"""What one device and its links can do."""

import json
import math
import os
from dataclasses import MISSING, dataclass, fields, replace

import psutil
import torch

from autopar.errors import UsageError
from autopar.files import read_text
from autopar.ir import records
from autopar.ir.mesh import Mesh, stride_of
from autopar.ir.node import ADAM_RATE, host_threads, local_ranks

PROFILE_VERSION = 1
DISK = 2e9
"""Bytes/s to and from a folder that is offloaded to."""
ELSEWHERE = 2**62
"""The `host_memory` of a device that offloads to another place than the host's memory, such as a folder."""


@dataclass(frozen=True)
class Link:
    """One collective, as measured on groups of `size` ranks that lie `stride` apart."""

    kind: str
    size: int
    stride: int
    latency: float
    """Seconds for the whole call."""
    bandwidth: float
    """Bytes that one device sends, per second."""

    def __post_init__(self) -> None:
        if not self.bandwidth > 0:
            raise UsageError(f"a link's bandwidth cannot be {self.bandwidth!r}")


@dataclass(frozen=True)
class Hardware:
    """Per device. Rates are what large operations reach, not the data sheet's peak."""

    flops: float
    """FLOP/s of 16-bit matmuls."""
    memory: int
    """Bytes."""
    memory_bandwidth: float
    """Bytes/s."""
    link_bandwidth: float
    """Bytes/s, one way, to the other devices of a node."""
    link_latency: float
    """Seconds for each hop of a collective."""
    float32_flops: float | None = None
    """FLOP/s of 32-bit matmuls; `flops` if None. 64-bit matmuls get half of it."""
    attention_share: float = 0.6
    """The share of the matmul rate that fused attention reaches. On a CPU, causal attention over 512 tokens."""
    peak_flops: float | None = None
    """The data sheet's 16-bit FLOP/s, which MFU is a share of; `flops` if None."""
    devices_per_node: int | None = None
    """None if all devices share a node."""
    network_bandwidth: float | None = None
    """Bytes/s, one way, between nodes; `link_bandwidth` if None."""
    network_latency: float | None = None
    """Seconds for each hop between nodes; `link_latency` if None."""
    links: tuple[Link, ...] = ()
    """Measurements, which go before the figures above."""
    overlap: float = 0.8
    """The share of a collective's time that compute can hide. The rest slows that compute down."""
    skew: float = 0.0
    """Seconds that a rank waits for the slowest, at a collective that follows some compute."""
    kernel_latency: float = 0.0
    """Seconds that even the smallest kernel takes."""
    optimizer_latency: float = 0.0
    """Seconds that AdamW's calls on one parameter take. A GPU's foreach form hides them."""
    packing: float = 0.0
    """How far a matmul's memory time adds to its arithmetic: 1 on a CPU, which packs the operands first."""
    compiled_gain: float = 1.0
    """How many times `float32_flops` the Inductor back end reaches in plain matmuls, where it has a better library."""
    reserve: int = 0
    """Bytes of `memory` that the default cap leaves to the driver, communication library and fragmentation."""
    device: str = "cpu"
    """"cuda" or "cpu": decides which kernels' temporaries a plan made without the device leaves room for."""
    name: str = "custom"
    host_memory: int = 2**38
    """Bytes of the host's memory that one device may offload to. By default an eighth of a server's 2 TiB."""
    host_bandwidth: float = 12.5e9
    """Bytes/s, one way, between a device and the host. By default that of a PCIe 4 link which two GPUs share."""
    host_memory_bandwidth: float = 30e9
    """Bytes/s at which the host steps one device's optimizer. By default 60% of an eighth of 16 channels of DDR4."""
    float8_flops: float | None = None
    """FLOP/s of float8 matmuls. None if a GPU has none; a CPU emulates them."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is str:
                valid = isinstance(value, str) and (field.name != "device" or value in ("cpu", "cuda"))
            elif field.name == "links":
                valid = isinstance(value, tuple) and all(isinstance(link, Link) for link in value)
            elif isinstance(value, int | float) and not isinstance(value, bool):
                may_be_zero = field.name.endswith("latency") or field.name in ("reserve", "overlap", "packing", "skew")
                is_whole = field.type in (int, int | None)
                valid = value < (2**63 if is_whole else 1e300) and (value >= 1 if is_whole else value > 1e-300)
                if valid := valid or (value == 0 and may_be_zero):
                    object.__setattr__(self, field.name, int(value) if is_whole else float(value))
            else:
                valid = value is None and field.default is None
            if not valid or (field.name == "overlap" and value > 1):
                raise UsageError(f"Hardware.{field.name} cannot be {value!r}")

    def to_json(self) -> str:
        return json.dumps({"format_version": PROFILE_VERSION, **records.encode(self)}, indent=1) + "\n"

    @staticmethod
    def from_json(text: str) -> "Hardware":
        """Raises ValueError. A file that was written by hand needs no version."""
        data = json.loads(text)
        if not isinstance(data, dict):
            raise ValueError("it is no JSON object")
        if (version := data.pop("format_version", PROFILE_VERSION)) != PROFILE_VERSION:
            raise ValueError(f"it has format {version!r}, and this autopar reads format {PROFILE_VERSION}")
        known = {field.name: field.default is MISSING for field in fields(Hardware)}
        for name in [*(data.keys() - known.keys()), *(n for n, needed in known.items() if needed and n not in data)]:
            raise ValueError(f"the field {name[:40]!r} is {'unknown' if name in data else 'missing'}")
        return Hardware(**data | {"links": records.decode(tuple[Link, ...], data.get("links", []), "links")})

    @property
    def sends_16_bits(self) -> bool:
        """Whether a 16-bit copy of a weight saves its two fetches more time than the host takes to make it."""
        return self.host_memory != ELSEWHERE and 1 / self.host_bandwidth > 1.5 / self.host_memory_bandwidth

    def measured(self, kind: str, mesh: Mesh, axis: int) -> Link | None:
        wanted = kind, mesh[axis], stride_of(mesh, axis)
        return next((link for link in self.links if (link.kind, link.size, link.stride) == wanted), None)

    def matmul_rate(self, dtype: torch.dtype) -> float:
        if dtype == torch.float8_e4m3fn:
            return self.float8_flops or self.matmul_rate(torch.float32)
        return self.flops if dtype.itemsize <= 2 else (self.float32_flops or self.flops) * 4 / dtype.itemsize

    def seconds_per_flop(self, dtype: torch.dtype, float8_share: float) -> float:
        """Of matmuls in a dtype, of which a share is in float8 instead."""
        return float8_share / self.matmul_rate(torch.float8_e4m3fn) + (1 - float8_share) / self.matmul_rate(dtype)

    def link(self, mesh: Mesh, axis: int) -> tuple[float, float]:
        """Bandwidth and latency of a ring along `axis`. Consecutive ranks share a node."""
        stride = stride_of(mesh, axis)
        node = self.devices_per_node
        if node is None or math.prod(mesh) <= node or node % (stride * mesh[axis]) == 0:
            return self.link_bandwidth, self.link_latency
        # The members of a group that share a node pool their network cards, and only one of them hops off it.
        together = max(1, min(mesh[axis], node // stride))
        bandwidth = min(self.link_bandwidth, (self.network_bandwidth or self.link_bandwidth) * together)
        hop = self.link_latency if self.network_latency is None else self.network_latency
        return bandwidth, (hop + (together - 1) * self.link_latency) / together

    def all_to_all(self, mesh: Mesh, axis: int) -> tuple[float, float]:
        """Bandwidth and latency when each device sends to all others on `axis`, through its own network card."""
        size, stride, node = mesh[axis], stride_of(mesh, axis), self.devices_per_node
        if node is None or math.prod(mesh) <= node or node % (stride * size) == 0:
            return self.link_bandwidth, self.link_latency
        remote = (size - max(1, min(size, node // stride))) / (size - 1)
        seconds = max(remote / (self.network_bandwidth or self.link_bandwidth), (1 - remote) / self.link_bandwidth)
        return 1 / seconds, self.link_latency if self.network_latency is None else self.network_latency


@dataclass(frozen=True)
class _Generation:
    """What the GPUs of one generation, in their usual hosts, have in common. See docs/clusters.md."""

    matmul_share: float
    """Of the peak."""
    attention_share: float
    """Of the matmuls' rate."""
    has_float8: bool
    host_bandwidth: float
    host_memory_bandwidth: float


_AMPERE = _Generation(0.76, 0.75, False, 12.5e9, 30e9)
_ADA = _Generation(0.76, 0.75, True, 12.5e9, 30e9)
_HOPPER = _Generation(0.65, 0.6, True, 50e9, 46e9)
_BLACKWELL = _Generation(0.6, 0.5, True, 50e9, 46e9)
FLOAT8_GAIN = 2.0
"""Over 16-bit matmuls, as in the data sheets."""


def _gpu(
    name: str,
    generation: _Generation,
    tflops: tuple[float, float],
    gib: float,
    tbps: float,
    links: tuple[float, float],
) -> Hardware:
    """From NVIDIA's data sheets: 16-bit and 32-bit TFLOP/s, memory, its TB/s, NVLink's GB/s and the network's Gb/s."""
    flops = generation.matmul_share * tflops[0] * 1e12
    return Hardware(
        flops=flops,
        peak_flops=tflops[0] * 1e12,
        float32_flops=0.75 * tflops[1] * 1e12,
        attention_share=generation.attention_share,
        memory=int(gib * 2**30),
        memory_bandwidth=0.85 * tbps * 1e12,
        link_bandwidth=0.8 * links[0] * 1e9,
        link_latency=2e-6,
        devices_per_node=8,
        network_bandwidth=0.85 * links[1] * 1e9 / 8,
        network_latency=8e-6,
        kernel_latency=4e-6,
        reserve=_gpu_reserve(int(gib * 2**30), int(gib * 2**30) // 20),
        device="cuda",
        name=name,
        host_bandwidth=generation.host_bandwidth,
        host_memory_bandwidth=generation.host_memory_bandwidth,
        float8_flops=FLOAT8_GAIN * flops if generation.has_float8 else None,
    )


def _pcie_card(name: str, tflops: tuple[float, float], gib: float, tbps: float, link: float, host_gib: int) -> Hardware:
    """An Ada card without NVLink. `link` is the GB/s that a collective reaches over PCIe 4."""
    card = _gpu(name, _ADA, tflops, gib, tbps, (link, 25))
    return replace(card, link_bandwidth=link * 1e9, link_latency=1e-5, host_memory=host_gib * 2**30)


def _gpu_reserve(memory: int, fragmented: int) -> int:
    """2 GiB for the CUDA context and NCCL, and what is lost to fragmentation."""
    return min(2 * 2**30 + fragmented, memory // 2)


def fragmentation(memory: int) -> int:
    """The bytes that PyTorch's allocator may leave unusable: 5%, or 1% if its segments can grow."""
    settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    return memory // (100 if "expandable_segments:True" in settings.replace(" ", "") else 20)


PRESETS = {
    preset.name: preset
    for preset in (
        _gpu("a100", _AMPERE, (312, 19.5), 79.2, 2.039, (300, 200)),
        _gpu("h100", _HOPPER, (989, 67), 79.2, 3.35, (450, 400)),
        _gpu(
            "h100-96gb", _HOPPER, (800, 54), 95.0, 2.4, (450, 400)
        ),  # held to 500 W, at about four fifths of the clock
        _gpu("h200", _HOPPER, (989, 67), 139.8, 4.8, (450, 400)),
        _gpu("b200", _BLACKWELL, (2250, 80), 178.3, 8.0, (900, 400)),
        _pcie_card("l40s", (362, 91.6), 44.4, 0.864, link=16, host_gib=128),
        _pcie_card("rtx4090", (165.2, 82.6), 23.5, 1.008, link=10, host_gib=64),  # no peer-to-peer: through the host
    )
}


def this_machine(device: torch.device) -> Hardware:
    """An estimate from what the machine says of itself. Nothing is timed, so plans repeat."""
    memory_per_rank = psutil.virtual_memory().total // local_ranks()
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        like = PRESETS[_preset_like(gpu.major, gpu.minor, gpu.total_memory)]
        reserve = _gpu_reserve(gpu.total_memory, fragmentation(gpu.total_memory))
        float8 = FLOAT8_GAIN * like.flops if (gpu.major, gpu.minor) >= (8, 9) else None
        own = {"host_memory": memory_per_rank * 8 // 10, "float8_flops": float8}
        own["host_memory_bandwidth"] = min(like.host_memory_bandwidth, ADAM_RATE * host_threads())
        return replace(like, memory=gpu.total_memory, reserve=reserve, name=gpu.name, **own)  # type: ignore[arg-type]
    threads = torch.get_num_threads()
    return Hardware(
        flops=1.2e11 * threads,
        memory=memory_per_rank,
        attention_share=0.4,
        memory_bandwidth=1.5e10 * math.sqrt(threads),
        link_bandwidth=1.1e9,
        link_latency=1.5e-4,
        overlap=0.2,  # gloo needs the same cores
        kernel_latency=5e-6,
        optimizer_latency=7e-5,
        packing=1,
        reserve=memory_per_rank // 10,
        name="cpu",
    )


def _preset_like(major: int, minor: int, memory: int) -> str:
    """The preset that is nearest to a GPU of this compute capability. Those of 8.6, 8.9 and 12 have PCIe alone."""
    if major == 12 or (major, minor) in ((8, 6), (8, 9)):
        return "l40s" if memory > 2**35 and minor != 6 else "rtx4090"
    return "b200" if major >= 10 else "h100" if major == 9 else "a100"


def as_configured(hardware: Hardware) -> Hardware:
    """If the script allows TF32, a GPU's float32 matmuls run on the tensor cores, at half their 16-bit rate."""
    if hardware.device == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return replace(hardware, float32_flops=max(hardware.float32_flops or 0, hardware.flops / 2))
    return hardware


def with_fixed_rates(hardware: Hardware) -> Hardware:
    """An H100's figures with this kind of device and host memory, for a plan that no noisy profile may change."""
    return replace(PRESETS["h100"], device=hardware.device, host_memory=hardware.host_memory)


def with_a_disk(hardware: Hardware) -> Hardware:
    """When a folder takes the place of the host's memory. Its free space is checked when the run starts."""
    rates = {name: min(DISK, getattr(hardware, name)) for name in ("host_bandwidth", "host_memory_bandwidth")}
    return replace(hardware, host_memory=ELSEWHERE, **rates)  # type: ignore[arg-type]


def load_hardware(source: "Hardware | str | os.PathLike[str]") -> Hardware:
    """From a preset's name, or a JSON file of `Hardware`'s fields."""
    if isinstance(source, Hardware):
        return source
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"hardware must be a preset's name, a file or an autopar.Hardware, not {source!r}")
    if str(source).lower() in PRESETS:
        return PRESETS[str(source).lower()]
    if not os.path.isfile(os.path.expanduser(source)):
        raise UsageError(f"hardware {str(source)!r} is neither a file nor a preset ({', '.join(PRESETS)})")
    try:
        return Hardware.from_json(read_text(source))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"{source} does not describe hardware: {error}") from None
