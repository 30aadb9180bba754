"""Importing autopar defines its own operators, and changes nothing else of torch's."""

import json
import os
import subprocess
import sys

SCRIPT = """
import json, sys, threading, types
import torch

def is_ours(item):
    is_code = issubclass(type(item), type | types.FunctionType)
    return is_code and str(item.__module__).startswith("autopar")

def patched():
    '''The attributes of torch's modules and classes that are autopar's code, or lists or tables with some in them.'''
    modules = [module for name, module in sys.modules.items() if name.partition(".")[0] == "torch"]
    classes = {x for module in modules for x in vars(module).values() if issubclass(type(x), type)}
    for owner in (*modules, *classes):
        for name, item in vars(owner).items():
            inside = (*item, *item.values()) if issubclass(type(item), dict) else item if type(item) is list else [item]
            if any(map(is_ours, inside)):
                yield name

def kernels():
    return {key for key in torch.library._impls if not key.startswith("autopar")}

def report():
    found = {*patched(), *(key for key in kernels() if "shallow_copy" in key or key not in stock)}
    hooks = torch.optim.Optimizer.step.__globals__["_global_optimizer_pre_hooks"]
    others = {"optimizer hooks": hooks, "threads": threading.active_count() > 1, "cuda": torch.cuda.is_initialized()}
    print(json.dumps(sorted(found | {name for name, item in others.items() if item})))

import torch._dynamo, torch._inductor.decomposition, torch.distributed.tensor
stock = kernels()
import autopar
report()
autopar.compile(torch.nn.Linear(32, 32), offload="all", offload_to=sys.argv[1], backend="eager", hardware="h100")
report()
"""


def test_torch_is_patched_only_once_a_tensor_is_sharded_or_offloaded(tmp_path):
    environment = {name: text for name, text in os.environ.items() if name != "LOCAL_RANK"}
    command = [sys.executable, "-c", SCRIPT, tmp_path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    imported, compiled = map(json.loads, done.stdout.splitlines())
    assert imported == []
    assert {"_foreach_supported_types", "aten/_has_compatible_shallow_copy_type/PythonTLSSnapshot"} <= set(compiled)
