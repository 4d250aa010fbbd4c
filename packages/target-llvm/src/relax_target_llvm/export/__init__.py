"""Ahead-of-time export: the VM's part of a program as native code, so that C can run it without Python."""
