"""Where the parts are wired together: into a training run, an evaluation, an estimate or a search."""
