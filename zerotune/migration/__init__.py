"""Runs that earlier releases stored. No code outside this folder knows how those releases differed.

`records` upgrades run.json and state.json as they are read. `tokens` makes the examples of a run that did not store
them. `base_model` verifies the base of an adapter that has no checksum of it.
"""
