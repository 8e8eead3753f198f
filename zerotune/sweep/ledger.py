"""A sweep's folder: the runs that it has, how each has ended, and the files that compare them."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from zerotune import console, disk, ownership
from zerotune.checkpoint import folder, sweep_folder
from zerotune.checkpoint.results import exported_result
from zerotune.formats import Json, SweepRecord
from zerotune.report.page import write_report
from zerotune.report.ranking import Ranking
from zerotune.sweep.grid import Combination
from zerotune.sweep.processes import Ending


@dataclass
class SweepLedger:
    """The sweep's sweep.json, in memory. Only the holder of the folder's lock may write it."""

    output: Path
    record: SweepRecord

    @classmethod
    def open(cls, output: Path) -> Self:
        """Read the folder's record, or begin a new one. It writes nothing."""
        today = datetime.date.today().isoformat()
        new: SweepRecord = {"zerotune_sweep": sweep_folder.FORMAT_VERSION, "date": today, "runs": {}}
        return cls(output, sweep_folder.read_sweep(output) or new)

    def is_done(self, name: str, combination: Combination) -> bool:
        """Whether starting the run again would change nothing. A failure may pass, but a divergence would repeat."""
        entry = self.record["runs"].get(name)
        if not entry or entry["options"] != combination.options or combination.settings.saving.override_checkpoints:
            return False
        has_record = folder.read_run(self.output / name) is not None
        return has_record and entry["state"] in ("finished", "diverged")

    def values_of(self, name: str, combination: Combination) -> Json:
        """What the run is given. The sweep keeps the time limit, and tells the runs apart in the trackers."""
        values = combination.values | {"output_dir": str(self.output / name), "max_minutes": None}
        logging = combination.settings.logging
        if logging.trackers:
            values["run_name"] = f"{logging.run_name or self.output.resolve().name}/{name}"
        if logging.wandb_name:
            values["wandb_name"] = f"{logging.wandb_name}/{name}"
        return values

    def begin(self, runs: Mapping[str, Combination], done: Sequence[str]) -> None:
        """Record this command's runs. Those of an earlier command stay, if they have begun."""
        entries = {name: entry for name, entry in self.record["runs"].items() if (self.output / name).is_dir()}
        for name, combination in runs.items():
            if name in done:
                entries[name]["swept"] = combination.swept
            else:
                options = combination.options
                entries[name] = {"swept": combination.swept, "options": options, "state": "unfinished", "problem": ""}
        self.record["runs"] = entries
        sweep_folder.write_sweep(self.output, self.record)

    def end(self, name: str, ending: Ending) -> None:
        """Record how a run has ended."""
        entry = self.record["runs"][name]
        entry["state"] = ending.state
        entry["problem"] = ending.problem
        sweep_folder.write_sweep(self.output, self.record)

    def _write_csv(self, ranking: Ranking) -> None:
        entries = self.record["runs"]
        options = list(dict.fromkeys(option for entry in entries.values() for option in entry["swept"]))
        metrics = ranking.metrics
        rows: list[list[object]] = [["run", "rank", "group", "state", *options, *metrics, "step", "best_step"]]
        for standing in ranking.standings:
            swept = entries[standing.name]["swept"] if standing.name in entries else {}
            group = None if standing.group is None else standing.group + 1
            row: list[object] = [standing.name, standing.rank, group, standing.state]
            row += [swept.get(option) for option in options]
            row += [standing.value_at_result(metric) for metric in metrics]
            row += [point.step if point else None for point in (standing.result, standing.best)]
            rows.append(row)
        ownership.make_way(self.output / ownership.RANKING)
        disk.write_bytes(self.output / ownership.RANKING, disk.as_csv(rows))

    def publish(self) -> None:
        """Write the report and ranking.csv for all runs in the folder, and print the ranking."""
        if not sweep_folder.runs_in(self.output):
            return
        report = self.output / ownership.REPORT
        ranking = write_report([self.output], report)
        assert ranking is not None
        self._write_csv(ranking)
        console.say(f"\n{ranking.as_text()}\n")
        winners = [standing for standing in ranking.standings if standing.is_best]
        if len(winners) == 1 and not ranking.has_groups:
            console.say(f"The best run's result is {exported_result(self.output / winners[0].name)}")
        console.say(f"The report is {report}, and the table {self.output / ownership.RANKING}")
