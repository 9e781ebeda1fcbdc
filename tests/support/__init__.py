"""What the tests share: tiny models, the hook oracle, random graphs and a pretend accelerator."""
