"""An inference server as the sampler. Start at sampler.py."""
