"""The samples that the demo trains on. They are model-written."""
