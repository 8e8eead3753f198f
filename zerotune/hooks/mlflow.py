"""MLflow. A thread does all the talking to it, so that a slow server does not hold up training."""

import json
import os
import queue
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import xxhash
from typing_extensions import override

from zerotune import console
from zerotune.formats import Json, Lineage
from zerotune.hooks.tracker import FINISH_SECONDS, Tracker, scalars

_METRICS_PER_REQUEST = 500
_PARAMS_PER_REQUEST = 100
_LONGEST_PARAM = 500
_LOSSES = ("loss", "eval_loss")
"""Every line of metrics has one of these, by which a line that MLflow already has is recognised."""


class MLflow(Tracker):
    """Logs to one MLflow run, which a resume continues. MLflow cannot replace a value, so a redone step is skipped."""

    name = "MLflow"

    def __init__(self, name: str, lineage: Lineage, history: Sequence[Json]) -> None:
        self.lines: queue.SimpleQueue[Json | None] = queue.SimpleQueue()
        """The lines for the thread to send. None tells it that the run has ended."""
        self.status = "KILLED"
        self.training_thread = threading.current_thread()
        for line in history:
            self.write(line)
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        self.thread = threading.Thread(target=self._work, args=(name, lineage), name="mlflow", daemon=True)
        with self.guarded():
            import mlflow  # An import in the thread could deadlock with one that training makes.

            self.mlflow = mlflow
            self.thread.start()

    def _find_or_create(self, client: Any, name: str, lineage: Lineage) -> Any:
        title = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "zerotune"
        experiment = client.get_experiment_by_name(title)
        experiment_id = experiment.experiment_id if experiment else client.create_experiment(title)
        # A run that goes back to a checkpoint with another learning rate keeps its id, but has other values to log.
        identity = xxhash.xxh3_64_hexdigest(json.dumps(lineage["identity"], sort_keys=True).encode())
        key = f"{lineage['run_id']}-{identity}"
        earlier = client.search_runs([experiment_id], f"tags.zerotune_run = '{key}'")
        if earlier:
            return earlier[0]
        return client.create_run(experiment_id, tags={"zerotune_run": key}, run_name=name)

    def _batches(self) -> Iterator[list[Json]]:
        """The lines as they come, together with any others that are waiting."""
        batch: list[Json] = []
        while True:
            line = self.lines.get()
            if line is None:
                break
            batch.append(line)
            if self.lines.empty() or sum(map(len, batch)) > _METRICS_PER_REQUEST:
                yield batch
                batch = []
        yield batch

    def _log_params(self, client: Any, run: Any, options: Json) -> None:
        params = []
        for key, value in options.items():
            if key not in run.data.params:  # MLflow refuses a new value for a parameter that it has.
                params.append(self.mlflow.entities.Param(key, str(value)[:_LONGEST_PARAM]))
        for start in range(0, len(params), _PARAMS_PER_REQUEST):
            client.log_batch(run.info.run_id, params=params[start : start + _PARAMS_PER_REQUEST])

    def _log_metrics(self, client: Any, run_id: str) -> None:
        """Send the lines that MLflow does not have yet, until the run ends."""
        logged = set()
        for loss in _LOSSES:
            for metric in client.get_metric_history(run_id, loss):
                logged.add((loss, metric.step))
        for batch in self._batches():
            timestamp_ms = int(1000 * time.time())
            metrics = []
            for line in batch:
                if any(loss in line and (loss, line["step"]) in logged for loss in _LOSSES):
                    continue
                for key, value in scalars(line).items():
                    metrics.append(self.mlflow.entities.Metric(key, value, timestamp_ms, line["step"]))
            client.log_batch(run_id, metrics=metrics)

    def _work(self, name: str, lineage: Lineage) -> None:
        with self.guarded():
            client = self.mlflow.MlflowClient()
            run = self._find_or_create(client, name, lineage)
            run_id = run.info.run_id
            client.update_run(run_id, status="RUNNING")
            self._log_params(client, run, lineage["options"])
            self._log_metrics(client, run_id)
            client.set_terminated(run_id, self.status)

    @override
    def write(self, line: Json) -> None:
        self.lines.put(line)

    @override
    def close(self) -> None:
        # Another thread closes the hooks only to end a run that was told to stop.
        if threading.current_thread() is self.training_thread and sys.exception() is None:
            self.status = "FINISHED"
        self.lines.put(None)  # The status must be set before this, because the thread then reads it.
        if self.thread.is_alive():
            self.thread.join(FINISH_SECONDS)
        if self.thread.is_alive():
            console.notice(f"MLflow did not take all metrics in {FINISH_SECONDS} seconds. metrics.jsonl has them all")
