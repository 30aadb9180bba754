"""Simulating the memory of a whole step: the state, the emitted stages in turn, and the optimizer."""

from collections.abc import Sequence

from autopar.analysis.cost import local_bytes
from autopar.analysis.memory import Footprint, Ledger, Profile, optimizer_scratch
from autopar.analysis.schedule import Run, Schedule
from autopar.codegen.stages import Stage
from autopar.ir.graph import Graph, Role
from autopar.ir.mesh import Mesh
from autopar.ir.options import Options

_RETURNED = {Role.OUTPUT: "outputs", Role.GRADIENT: "gradients"}


def simulate(
    graph: Graph, schedule: Schedule, stages: Sequence[Stage], mesh: Mesh, options: Options, device: str, resident: int
) -> Footprint:
    """Gradients are taken to be freed before the step, as `zero_grad` does, and outputs to live to its end."""
    runs = [step for steps in schedule for step in steps if isinstance(step, Run) and step.node.call is None]
    node_of = {run.outputs[0]: run.node for run in runs}
    size = {local: local_bytes(local.value.type, local.layout, mesh) for local in node_of}
    trained = {graph.parameter_of(node) for node in node_of.values() if node.role is Role.GRADIENT}
    parameters = sorted((local for local, node in node_of.items() if node in trained), key=lambda x: node_of[x].port)
    itemsizes = [local.value.type.dtype.itemsize for local in parameters]
    updated = {node.port for node in node_of.values() if node.role is Role.UPDATE}
    ledger = Ledger(
        {
            "parameters": sum(size[local] for local, node in node_of.items() if node.role is Role.PARAMETER),
            "optimizer": resident
            + int(sum(size[x] // i * options.optimizer_bytes(i) for x, i in zip(parameters, itemsizes, strict=True))),
            "gradients": 0,
            "activations": 0,
            "inputs and buffers": sum(size[local] for local, node in node_of.items() if node.role is Role.INPUT),
        }
    )
    last_read = {local: index for index, stage in enumerate(stages) for local in stage.inputs}
    for local, node in node_of.items():
        if (
            node.role in (Role.PARAMETER, Role.INPUT)
            and node.port in updated
            and last_read.get(local, 0) >= len(graph.regions)
        ):
            ledger.add(local, "activations", size[local])  # backward reads a copy from before the update
    for index, stage in enumerate(stages):
        if index == len(graph.regions):
            ledger.free(local for local, node in node_of.items() if node.role is Role.UPDATE)
            for local in (local for local, node in node_of.items() if node.role is Role.TANGENT):
                ledger.add(("tangent", local), "outputs", size[local])  # autograd holds it to the end
        ledger.run(stage.code.memory, [local if last_read[local] == index else None for local in stage.inputs])
        for local, held in zip(stage.outputs, stage.code.memory.outputs, strict=True):
            ledger.add(
                local, _RETURNED.get(node_of[local].role, "activations") if local in node_of else "activations", held
            )
    ledger.free(("tangent", local) for local in node_of)
    sizes = [size[local] for local in parameters]
    scratch = sum(n * copies for n, copies in zip(sizes, optimizer_scratch(sizes, options, device), strict=True))
    ledger.run(Profile(((scratch, ()),), ()), [])
    return ledger.footprint()
