"""The passes that every target needs: from operators to kernels that a schedule can take."""
