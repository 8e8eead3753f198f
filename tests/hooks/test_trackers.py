"""TensorBoard's and MLflow's own readers find every metric of a run that was stopped and resumed."""

import shutil

import pytest

from tests.checkpoint.runs import stop
from tests.support.ranks import metrics, train


def in_tensorboard(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run / "tensorboard"), {"scalars": 0}, purge_orphaned_data=False).Reload()
    return {name: [(event.step, event.value) for event in events.Scalars(name)] for name in events.Tags()["scalars"]}


def in_mlflow(uri):
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    [run] = client.search_runs([client.get_experiment_by_name("zerotune").experiment_id])
    assert (run.info.status, run.info.run_name, run.data.params["batch_size"]) == ("FINISHED", "mine", "5")
    histories = {name: client.get_metric_history(run.info.run_id, name) for name in run.data.metrics}
    return {name: sorted((point.step, point.value) for point in points) for name, points in histories.items()}


@pytest.mark.slow
def test_every_metric_is_there_with_each_step_once(flags, tmp_path, monkeypatch):
    pytest.importorskip("mlflow"), pytest.importorskip("tensorboard")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    flags |= {"report_to": ["tensorboard", "mlflow"], "run_name": "mine", "eval_fraction": 0.2, "eval_steps": 1}
    run = flags["output_dir"]
    stop(3, flags | {"checkpoint_steps": 2})
    shutil.rmtree(run / "step_3")  # As after a crash, step 3 was logged and is then taken again.
    assert f"Resuming from {run}/step_2" in train(2, **flags)

    lines = metrics(run, "step")
    for found in (in_tensorboard(run), in_mlflow(uri)):
        for name in {name for line in lines for name in line} - {"step"}:
            logged = [line for line in lines if name in line]
            assert [step for step, _ in found[name]] == [line["step"] for line in logged], name
            if "seconds" not in name and "memory" not in name:
                assert [value for _, value in found[name]] == pytest.approx([line[name] for line in logged], rel=1e-5)


def test_a_tracker_that_fails_costs_a_notice(flags):
    pytest.importorskip("mlflow")
    output = train(1, **flags, report_to="mlflow", environment={"MLFLOW_TRACKING_URI": "nosuch://store"})
    assert "MLflow failed, and the run continues without it" in output and len(metrics(flags["output_dir"])) == 4


def test_a_login_to_a_wandb_server_with_a_port_is_found(tmp_path, monkeypatch):
    import wandb
    from wandb.sdk.lib.wbauth import wbnetrc

    from zerotune.hooks.wandb import has_login

    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    wbnetrc.write_netrc_auth(host="http://127.0.0.1:8080", api_key="x" * 40)
    assert has_login(wandb.Settings(base_url="http://127.0.0.1:8080"))
    assert not has_login(wandb.Settings(base_url="http://127.0.0.1:9090"))
