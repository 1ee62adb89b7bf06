"""On a TPU pod, the coordinator's order of hosts is not JAX's, and the mesh is in neither. Two CPU processes copy that.

Run as a script, this file is one of those processes.
"""

import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

ROWS = 8


@pytest.mark.slow
def test_hosts_in_another_order_than_their_devices_agree_on_rows_checkpoints_and_choices(tmp_path):
    import support

    port = support.free_port()
    commands = [[sys.executable, __file__, str(host), str(port), str(tmp_path)] for host in range(2)]
    options = {"stderr": subprocess.PIPE, "text": True, "env": os.environ | {"XLA_FLAGS": ""}}
    codes, logs = support.finish(*(subprocess.Popen(command, **options) for command in commands))
    assert codes == [0, 0], logs

    seen = [json.loads((tmp_path / f"{host}.json").read_text()) for host in range(2)]
    assert [host["process_index"] for host in seen] == [1, 0]
    assert [host["own_rows"] for host in seen] == [[2, 3, 4, 5], [0, 1, 6, 7]]
    for host in seen:
        assert host["each"] == [0, 1] and host["first"] == 0
        assert host["batch"] == list(range(ROWS))
        assert host["restored_step"] == 1 and host["restored"] == list(range(ROWS))
        assert host["attention"] == "gpu"


def be_a_host(number, port, folder):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_enable_preemption_service", False)
    jax.config.update("jax_enable_compilation_cache", False)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, number, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    connection = jax._src.distributed.global_state
    connection.process_id = 1 - number  # The CPU backend takes its process index from this, as it starts.
    devices = jax.devices()
    connection.process_id = number

    from bertjax.model import axes
    from bertjax.model.config import Execution, ModelConfig
    from bertjax.system import files, hosts
    from bertjax.training import autotune, sharding
    from bertjax.training.checkpoints import Checkpoints
    from bertjax.training.state import Skips, State, put

    grid = np.array([devices[index] for index in (0, 2, 3, 1)]).reshape(4, 1, 1)
    mesh = jax.sharding.Mesh(grid, axes.MESH_AXES, axis_types=(jax.sharding.AxisType.Auto,) * 3)
    seen = {"process_index": jax.process_index(), "each": hosts.each(hosts.index), "first": hosts.first(hosts.index)}

    own_rows = sharding.local_rows(mesh, ROWS)
    seen["own_rows"] = own_rows.tolist()
    seen["batch"] = sharding.fetch(sharding.put_local_rows({"rows": own_rows.astype(np.int32)}, mesh))["rows"].tolist()

    weights = {"weight": np.arange(ROWS, dtype=np.float32)}
    layout = sharding.batch_sharding(mesh)
    weights = sharding.put_whole(weights, layout)
    state = State(weights, {"mean": weights}, {}, {}, put(Skips(), mesh))
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding), state)
    with jax.set_mesh(mesh):
        checkpoints = Checkpoints(files.absolute(folder) / "checkpoints", keep=1)
        checkpoints.save(1, state)
        checkpoints.wait()
        seen["restored_step"], restored = checkpoints.restore(shapes)
        seen["restored"] = sharding.fetch(restored.trained)["weight"].tolist()

    # Only one host reads the record. The other would time the implementations, and has nothing to do so with.
    record = files.path(folder) / "attention.json"
    hosts.first(lambda: files.write_json(record, {"cpu, float32, 2 rows of 8, 2 heads of 4": "gpu"}))
    autotune._kernels = lambda platform: ["gpu"]
    autotune._working_trials = lambda kernels, trial: dict.fromkeys(["plain", *kernels])
    config = ModelConfig(hidden_size=8, num_attention_heads=2)
    seen["attention"] = autotune.choose_attention("auto", config, Execution(), mesh, ROWS, 8, record)

    files.write_json(files.path(folder) / f"{number}.json", seen)
    jax.distributed.shutdown()


if __name__ == "__main__":
    be_a_host(int(sys.argv[1]), *sys.argv[2:])
