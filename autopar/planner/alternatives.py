"""What else each node could have done, for the plan to show."""

from collections.abc import Iterable

from autopar.analysis.strategies import read_through
from autopar.ir.decisions import Decisions, Strategy
from autopar.ir.graph import Node
from autopar.solver.choices import Chooser
from autopar.solver.problem import Problem
from autopar.solver.restrictions import Restrictions

LISTED = 4


def alternatives(
    problem: Problem, decisions: Decisions, nodes: Iterable[Node]
) -> dict[Node, list[tuple[Strategy, float]]]:
    """The chosen strategy and the cheapest that differ on one axis, with their seconds if the neighbours stay."""
    graph, mesh, costs, chosen = problem.graph, problem.mesh, problem.costs, decisions.strategies
    chooser = Chooser(problem, Restrictions(problem))
    choices = [chooser.along([axis], chosen) for axis, size in enumerate(mesh) if size > 1]

    def seconds(node: Node, strategy: Strategy) -> float:
        conversions = set()
        for use, layout in zip(node.uses, strategy.operands, strict=True):
            maker = graph.producer[use.value]
            made = chosen[maker].results[maker.results.index(use.value)]
            conversions.add((use.value, made, read_through(use.views, layout, mesh).root))
        for value, made in zip(node.results, strategy.results, strict=True):
            for reader in graph.consumers[value]:
                pairs = zip(reader.uses, chosen[reader].operands, strict=True)
                conversions |= {
                    (value, made, read_through(u.views, at, mesh).root) for u, at in pairs if u.value is value
                }
        return costs.compute(node, strategy) + sum(sorted(costs.conversion(v.type, a, b) for v, a, b in conversions))

    found = {}
    for node in nodes:
        others = dict.fromkeys(strategy for along in choices for strategy in along[node] if strategy != chosen[node])
        priced = sorted(((other, seconds(node, other)) for other in others), key=lambda pair: pair[1])
        found[node] = [(chosen[node], seconds(node, chosen[node])), *priced[:LISTED]]
    return found
