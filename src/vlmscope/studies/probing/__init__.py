"""What is readable where, and why does the model fail? Probes, and what follows from them."""
