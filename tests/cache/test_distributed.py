"""Two real processes on loopback, joined by `jax.distributed`, that share one cache folder."""

import json
import socket

import numpy as np

JOB = """
    import json, sys, jax, jax.numpy as jnp, numpy as np, reroll
    from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

    jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event.rpartition("_")[2]))
    mesh = Mesh(np.array(jax.devices()), ("batch",))

    def place(array, *axes):
        return jax.make_array_from_callback(array.shape, NamedSharding(mesh, P(*axes)), array.__getitem__)

    def loss_of(weights, xs):
        h = jnp.zeros_like(xs[0])
        for x in xs:
            h = jnp.tanh(h @ weights["state"] + x @ weights["input"])
        return jnp.mean((h - 0.5) ** 2)

    def step(weights, xs):
        loss, gradient = jax.value_and_grad(loss_of)(weights, xs)
        return jax.tree.map(lambda w, g: w - 0.2 * g, weights, gradient), loss

    def train(step):
        weights, losses = initial, []
        for _ in range(4):
            weights, loss = step(weights, xs)
            losses.append(float(loss))
        return losses

    normal = lambda *shape: np.random.default_rng(0).standard_normal(shape, np.float32)
    initial = {name: place(normal(4, 4) / 4) for name in ("state", "input")}
    xs = place(normal(24, 8, 4), None, "batch")
    shardings = {"out_shardings": NamedSharding(mesh, P())}
    rolled = reroll.jit(step, optimize="compile", **shardings)
    report = {
        "losses": train(rolled),
        "local": int(reroll.jit(lambda x: x + 1)(jax.process_index())),
        "hits": events.count("hits"),
        "program": rolled.lower(initial, xs).as_text(),
    }
    if not report["hits"]:  # one job's reference serves both
        report["expected"] = train(jax.jit(step, **shardings))
    with open(sys.argv[3], "w") as file:
        json.dump(report, file)
"""


def test_the_processes_of_a_job_train_one_rolled_program_and_share_a_folder(start, tmp_path):
    def run_job(*hash_seeds):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        reports = [tmp_path / f"{seed}.json" for seed in hash_seeds]
        processes = [
            start(JOB, address, rank, reports[rank], JAX_NUM_CPU_DEVICES="2", PYTHONHASHSEED=seed)
            for rank, seed in enumerate(hash_seeds)
        ]
        try:
            for process in processes:
                process.communicate(timeout=180)
                assert process.returncode == 0
        finally:
            for process in processes:
                process.kill()
        return [json.loads(report.read_text()) for report in reports]

    reports = run_job("1", "2") + run_job("3", "4")
    assert [(report["local"], report["hits"]) for report in reports] == [(1, 0), (2, 0), (1, 2), (2, 2)]
    (program,) = {report["program"] for report in reports}
    assert "stablehlo.while" in program
    for report in reports:
        assert report["losses"][-1] < report["losses"][0]
        np.testing.assert_allclose(report["losses"], reports[0]["expected"], rtol=1e-4)
