"""The program that `run_on_cluster` starts."""

import sys
from pathlib import Path

import cloudpickle

import tfdist
from tfdist.platforms import find_cluster

if __name__ == "__main__":
    folder, devices = Path(sys.argv[1]), int(sys.argv[2])
    if devices > 1:
        tfdist.virtual_devices(devices)
    cluster = find_cluster()
    if cluster:
        tfdist.multi_worker()  # Before the function's module is imported, which may make a tensor.
    function, arguments = cloudpickle.loads((folder / "call").read_bytes())
    result = function(*arguments)
    (folder / str(cluster.rank if cluster else 0)).write_bytes(cloudpickle.dumps(result))
