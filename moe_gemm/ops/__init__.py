"""What is computed, apart from how: problems, activations, references and model presets."""
