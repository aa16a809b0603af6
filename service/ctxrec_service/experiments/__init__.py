"""Online experiments: traffic splits between models, and results by model and by scenario."""
