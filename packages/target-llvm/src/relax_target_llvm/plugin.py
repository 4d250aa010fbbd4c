"""The entry point that core loads."""
