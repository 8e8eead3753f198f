"""report.html: one or more runs at a glance, in one file that needs no network."""
