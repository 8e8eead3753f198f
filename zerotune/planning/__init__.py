"""What is worked out before any weight loads: the job, estimates of memory, disk and time, advice, and the tuner."""
