"""A stand-in for an Ascend stack, written from the vendor's documents. It shares no code with the package."""
