"""Latent coordinates: fitted to the images, or given."""
