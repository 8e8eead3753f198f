"""The one loop, and what it needs of DeepSpeed. It knows objectives and hooks only by their protocols."""
