"""What do activations stand for? Reading vectors, the logit lens, similarity and latents."""
