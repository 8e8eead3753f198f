"""Which of the files for a server are deleted."""

from zerotune.inference.server.versions import Series, leftovers


def written(output):
    series = Series(output, Series.new_name())
    version = series.version(1)
    series.create(version)
    (version.folder / "model-00001-of-00002.safetensors").write_text("weights")
    return series


def test_only_the_files_of_a_command_that_has_ended_are_leftovers(tmp_path):
    live = written(tmp_path)
    killed = written(tmp_path)
    killed.live_lock.release()
    own_files = [killed.version(1).folder / "notes.txt", killed.folder.parent / "mine" / "1" / "model.safetensors"]
    for file in own_files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("the user's")

    for series in leftovers(tmp_path, owns_output=True):
        series.delete()
    assert list(live.version(1).folder.iterdir())
    live.delete()
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == set(own_files)


def test_no_empty_folder_stays(tmp_path):
    written(tmp_path).delete()
    assert not list(tmp_path.iterdir())
