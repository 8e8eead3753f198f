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

_METRICS_PER_REQUEST, _PARAMS_PER_REQUEST, _LONGEST_PARAM = 500, 100, 500
_LOSSES = ("loss", "eval_loss")
"""Every line of metrics has one of these, by which a line that MLflow already has is recognised."""


class MLflow(Tracker):
    """Logs to one MLflow run, which a resume continues. MLflow cannot replace a value, so a redone step is skipped."""

    name = "MLflow"

    def __init__(self, name: str, lineage: Lineage, history: Sequence[Json]) -> None:
        self.lines: queue.SimpleQueue[Json | None] = queue.SimpleQueue()
        self.status, self.training_thread = "KILLED", threading.current_thread()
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
        found = client.get_experiment_by_name(title)
        experiment = found.experiment_id if found else client.create_experiment(title)
        # A run that goes back to a checkpoint with another learning rate keeps its id, but has other values to log.
        identity = xxhash.xxh3_64_hexdigest(json.dumps(lineage["identity"], sort_keys=True).encode())
        key = f"{lineage['run_id']}-{identity}"
        earlier = client.search_runs([experiment], f"tags.zerotune_run = '{key}'")
        return earlier[0] if earlier else client.create_run(experiment, tags={"zerotune_run": key}, run_name=name)

    def _batches(self) -> Iterator[list[Json]]:
        """The lines as they come, together with any others that are waiting."""
        batch: list[Json] = []
        while (line := self.lines.get()) is not None:
            batch.append(line)
            if self.lines.empty() or sum(map(len, batch)) > _METRICS_PER_REQUEST:
                yield batch
                batch = []
        yield batch

    def _work(self, name: str, lineage: Lineage) -> None:
        with self.guarded():
            client, entities = self.mlflow.MlflowClient(), self.mlflow.entities
            run = self._find_or_create(client, name, lineage)
            run_id, options = run.info.run_id, lineage["options"].items()
            client.update_run(run_id, status="RUNNING")
            params = [
                entities.Param(key, str(value)[:_LONGEST_PARAM]) for key, value in options if key not in run.data.params
            ]
            for start in range(0, len(params), _PARAMS_PER_REQUEST):
                client.log_batch(run_id, params=params[start : start + _PARAMS_PER_REQUEST])
            logged = {(loss, metric.step) for loss in _LOSSES for metric in client.get_metric_history(run_id, loss)}
            for batch in self._batches():
                new = [
                    line for line in batch if not any((key, line["step"]) in logged for key in _LOSSES if key in line)
                ]
                now = int(1000 * time.time())
                metrics = [entities.Metric(*item, now, line["step"]) for line in new for item in scalars(line).items()]
                client.log_batch(run_id, metrics=metrics)
            client.set_terminated(run_id, self.status)

    @override
    def write(self, line: Json) -> None:
        self.lines.put(line)

    @override
    def close(self) -> None:
        if threading.current_thread() is self.training_thread and sys.exception() is None:
            self.status = "FINISHED"
        self.lines.put(None)
        if self.thread.is_alive():
            self.thread.join(FINISH_SECONDS)
        if self.thread.is_alive():
            console.notice(f"MLflow did not take all metrics in {FINISH_SECONDS} seconds. metrics.jsonl has them all")
