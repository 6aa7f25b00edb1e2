"""Loads a model over the stand-in in a new process, with the real compilers, and prints what happened."""

import json
import sys

import numpy as np
import stand_in

import fastinfer

folder, path = sys.argv[1:]
driver, seen = stand_in.StandIn(stand_in.build(folder)), {}


def refusal(device):
    try:
        fastinfer.load(path, device=device)
    except fastinfer.DeviceError as error:
        return str(error)


driver.fail("cuInit", 100)
seen["no device"] = refusal("cuda")
fastinfer.load(path, device="cuda:1").predict(np.ones((2, 3)))
seen["launched"] = "cuLaunchKernel" in driver.calls()
seen["contexts"] = driver.contexts()
seen["compilers"] = sorted({"numba", "llvmlite", "numba_cuda_mlir"} & set(sys.modules))
if seen["compilers"]:
    from fastinfer.cuda.device import open_device

    for name, capability in [("too old", 35), ("too new", 990)]:
        driver.capability = capability
        open_device.cache_clear()
        seen[name] = refusal("cuda")
seen["violation"] = driver.violation.decode()
print(json.dumps(seen))
