"""The files of sampled episodes: groups.jsonl, and the folder rollouts/."""

import json
from collections.abc import Sequence
from pathlib import Path

from typing_extensions import override

from zerotune import disk, ownership
from zerotune.formats import SavedEpisode
from zerotune.hooks.base import Hook
from zerotune.hooks.files import rewind_lines
from zerotune.hooks.groups import logged_group, telling_group
from zerotune.hooks.strict_json import strict


def rewind_episodes(output: Path, last_step: int) -> None:
    """Delete zerotune's own files of any later step from the run's rollouts/, and those that a kill left unfinished."""
    folder = output / ownership.EPISODES
    with disk.writing(folder):
        for path in ownership.episode_files_after(output, last_step):
            if ownership.is_ours(path):
                path.unlink()
        for leftover in folder.glob(disk.temporary_name(Path("*step_*.jsonl")).name):
            leftover.unlink()


class GroupsFile(Hook):
    """Appends one group of each step to groups.jsonl, from which the report takes its episodes."""

    def __init__(self, path: Path, finished_steps: int) -> None:
        self.path = path
        ownership.make_way(path)
        rewind_lines(path, finished_steps)

    @override
    def after_episodes(self, step: int, episodes: Sequence[SavedEpisode]) -> None:
        if not episodes:
            return
        line = json.dumps(logged_group(step, telling_group(episodes)))
        with disk.writing(self.path), self.path.open("ab") as file:
            file.write(line.encode() + b"\n")


def _line(episode: SavedEpisode) -> bytes:
    values = dict(episode)
    line = {}
    # The keys and their order are what shows later that the file is zerotune's.
    for key in SavedEpisode.__annotations__:
        line[key] = values[key]
        if key != "sequences":  # Token ids are most of the line, and need no check.
            line[key] = strict(values[key])
    return json.dumps(line).encode() + b"\n"


class EpisodeFiles(Hook):
    """Writes all episodes of each step, and of each evaluation, to a file in rollouts/."""

    def __init__(self, output: Path) -> None:
        self.folder = output / ownership.EPISODES
        if not self.folder.is_dir():
            ownership.move_aside(self.folder)

    def _write(self, name: str, episodes: Sequence[SavedEpisode]) -> None:
        if not episodes:
            return
        path = self.folder / name
        ownership.make_way(path)
        with disk.replacing(path) as file:
            for episode in episodes:
                file.write(_line(episode))
        # Otherwise a power cut could keep the step's checkpoint and lose this file's name.
        with disk.writing(path):
            disk.flush(self.folder)

    @override
    def after_episodes(self, step: int, episodes: Sequence[SavedEpisode]) -> None:
        self._write(f"step_{step}.jsonl", episodes)

    @override
    def after_eval_episodes(self, step: int, episodes: Sequence[SavedEpisode]) -> None:
        self._write(f"eval_step_{step}.jsonl", episodes)
