"""Problems as the samplers see them: densities of unconstrained coordinates."""
