"""How a GAM's response depends on its linear predictors."""
