"""The NVIDIA GPU target. Its public face is `target="cuda"`; nothing here is imported by users."""
