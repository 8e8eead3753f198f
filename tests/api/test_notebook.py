"""In a real kernel."""

import html
import re
import threading
import time
from pathlib import Path

import nbformat
import pytest
from jupyter_client import KernelManager
from nbclient import NotebookClient

from tests.checkpoint.runs import assert_same_run, steps_in
from tests.support import ranks, tiny


def shown(cell):
    return [output["data"].get("text/html", "") for output in cell.outputs if "data" in output]


def printed(cell):
    return "".join(output.get("text", "") for output in cell.outputs)


def test_the_example_runs(tmp_path):
    notebook = nbformat.read(ranks.ROOT / "examples/notebook.ipynb", 4)
    tiny.save(tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct")  # A folder of that name stands for the hub's model.
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    _, preview, plan, training, answers = (cell for cell in notebook.cells if cell.cell_type == "code")
    assert "⟦Short answer: Tokyo" in printed(preview) and not shown(preview)
    assert "Cost, in your price's currency" in printed(plan)
    progress, report = shown(training)
    assert re.search(r'<progress value="(\d+)" max="\1"', progress) and progress.count("<polyline") == 2
    assert html.escape((tmp_path / "runs/notebook/report.html").read_text()) in report
    assert "After:" in printed(answers)


CELL = """
import pathlib, time, zerotune

class Waiting(zerotune.Hook):
    def before_step(self, step):
        if step == 2 and not pathlib.Path("reached").exists():
            pathlib.Path("reached").touch()
            time.sleep(2)

def shout(row):
    return row | dict(completion=row["completion"] + ENDING)

ENDING = "!"
zerotune.train(**{flags}, dataset={rows}, preprocessor=shout, hooks=Waiting(), ranks={ranks})
"""


def interrupt_at(file, manager):
    deadline = time.monotonic() + 300
    while not file.exists() and time.monotonic() < deadline:
        time.sleep(0.02)
    manager.interrupt_kernel()


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2])
def test_an_interrupt_saves_the_step_and_the_cell_resumes(flags, tmp_path, count):
    rows = tiny.rows("single", 11)
    options = {name: str(value) if isinstance(value, Path) else value for name, value in flags.items()}
    del options["dataset_name"]
    source = CELL.format(flags=options, rows=rows, ranks=count)
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for _ in range(2)])
    manager = KernelManager()
    threading.Thread(target=interrupt_at, args=(tmp_path / "reached", manager), daemon=True).start()
    client = NotebookClient(
        notebook, manager, timeout=300, allow_errors=True, resources={"metadata": {"path": tmp_path}}
    )
    try:
        client.execute()
    finally:
        manager.shutdown_kernel(now=True)

    stopped, resumed = notebook.cells
    [line] = stopped.outputs[-1]["traceback"]
    assert re.match(r"Stopped: Stopped by SIG\w+ after step 2 of 4", line), stopped
    assert "Resuming from" in printed(resumed) and '<progress value="4"' in shown(resumed)[0], resumed
    assert steps_in(flags["output_dir"]) == [2, 4]
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [row | {"completion": row["completion"] + "!"} for row in rows])
    ranks.train(count, **flags | {"dataset_name": data, "output_dir": tmp_path / "unbroken"})
    assert_same_run(flags["output_dir"], tmp_path / "unbroken", 0)
