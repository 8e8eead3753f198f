"""The performance page compares medians, against the setting of TRL's that was repeated."""

from bench.table import COMPARISONS, row, updated


def test_a_row_of_a_comparison():
    timings = [("zerotune", 4), ("TRL padded, micro-batch 2", 10), ("TRL padded, micro-batch 1", 11)]
    timings += [("zerotune", 6), ("TRL padded, micro-batch 2", 12), ("zerotune", 20), ("TRL padded, micro-batch 2", 14)]
    runs = [{"name": name, "seconds": seconds, "peak_memory_bytes": seconds * 2**29} for name, seconds in timings]
    assert row("SFT", {"steps": 2, "runs": runs}) == (
        "| SFT | **2.0x** | 3.0 (2.0 to 10.0) | 6.0 (5.0 to 7.0) | 3.0 and 6.0 | padded, micro-batch 2 |"
    )


def test_a_row_of_grpo_leaves_out_the_step_that_warms_up():
    runs = {
        "zerotune": [{"seconds": [90, 2], "peak_memory_bytes": 2**30}],
        "TRL, micro-batch 4": [{"seconds": [9, 3], "peak_memory_bytes": 2**31}],
    }
    assert row("GRPO", {"runs": runs}) == "| GRPO | **1.5x** | 2.0 | 3.0 | 1.0 and 2.0 | micro-batch 4 |"


def test_rows_that_are_not_run_again_keep_the_caption_of_their_own_run():
    first, second, *_ = COMPARISONS

    def rows(*workloads):
        return {workload: f"| {workload} | 2x |" for workload in workloads}

    old = updated("", "Commit a:", rows(first, second))
    mixed = updated(old, "Commit b:", rows(second))
    assert mixed == updated("", "Commit a:", rows(first)) + "\n" + updated("", "Commit b:", rows(second))
    assert updated(mixed, "Commit b:", rows(first)) == old.replace("Commit a", "Commit b")
