"""A layer of routed experts as one operator: tokens, their choices and gates in, and tokens out.

    y[t] = sum over k of gates[t, k] * down[e](activation(up[e](x[t]))),  where e = choices[t, k]

All of its tensors have static shapes. What depends on the routing stays inside, in buffers of a bounded size.
"""
