"""Forward passes without gradients: reference log-probs, rewards and generation."""
