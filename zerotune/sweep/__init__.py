"""A sweep: one run for each combination of values, side by side where the devices allow."""
