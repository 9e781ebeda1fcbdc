"""What does the model use? Ablation, patching, steering, attribution and alignment search."""
