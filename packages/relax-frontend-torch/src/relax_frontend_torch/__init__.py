"""The PyTorch importer and `torch.compile` backend. Its public face is `relax.frontend.torch`."""
