"""Printing scheduled loops as LLVM IR."""
