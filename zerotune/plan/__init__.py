"""What a run will need, worked out before any weight loads: memory, disk and time."""
