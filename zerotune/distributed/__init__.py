"""The ranks and their devices, and the only code that uses the internals of DeepSpeed or patches another library."""
