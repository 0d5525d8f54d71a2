"""What is measured, as models."""
