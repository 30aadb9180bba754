"""From a traced graph to a plan: the candidates, the search among them, and binding a plan to a graph."""
