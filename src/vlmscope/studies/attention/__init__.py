"""Attention as a Markov chain: its spectra, and its principal component."""
