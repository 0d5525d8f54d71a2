"""The field's files: STAR, .cs, MRC and tables of latent coordinates."""
