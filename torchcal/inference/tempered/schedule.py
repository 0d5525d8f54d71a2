"""Every threshold by which the default sampler sizes its work and moves from one phase to the next."""

from dataclasses import dataclass

FEW_DIMENSIONS = 12  # in which a random walk goes as far as a trajectory, for the same cost


@dataclass(frozen=True)
class Schedule:
    """They trade time against thoroughness. None biases the draws, since the final chains have a fixed kernel."""

    # The budget, in evaluations for each effective sample asked for. One without a gradient is usually a slow program.
    budget_with_gradients: int = 5000
    budget_without_gradients: int = 250
    least_budgeted_ess: int = 4000  # finding the mass costs the same, however few samples are wanted

    # Particles in each half of a population.
    ess_per_particle: int = 8
    ess_per_costly_particle: int = 32  # without gradients
    particles_per_dimension: int = 12  # enough to fit a covariance
    usual_particles: tuple[int, int] = (128, 1024)  # fewer miss small modes, and more add little
    most_free_particles: int = 2048  # on an accelerator that has room for them, since more find smaller modes
    fewest_particles: int = 8  # however small the budget
    evaluations_per_particle: tuple[int, int] = (40, 6)  # in annealing and refining: a constant, and for each dimension
    evaluations_per_ess: int = 10  # in the chains, usually
    forecast_per_particle: tuple[int, int] = (16, 8)  # likewise without gradients, where the user is told beforehand

    # Shares of the budget.
    share_for_replacing: float = 1 / 8  # of what is left, for each population to replace invalid draws of the prior
    reserve_after_annealing: float = 0.15  # annealing is cut short rather than leave the chains less than this
    reserve_after_refining: float = 0.3

    # Mixtures.
    most_fitted_points: int = 4096  # more would only slow the fit
    fitted_points_per_dimension: int = 40  # unless there are many dimensions
    components_across_gaps: int = 4  # at least, however many the dimensions, if other chains found separate modes
    broad_share: float = 0.25  # of proposals, from the broader mixture fitted a little before β = 1

    # Refining. A sweep moves every particle once.
    sweeps_per_fit: int = 2
    remembered_sweeps: int = 6  # the mixture is fitted to these last ones
    good_acceptance: float = 0.55  # of jumps; a better mixture would not repay its cost
    least_gain: float = 0.02  # in that acceptance, from one fit to the next
    most_sweeps: int = 12
    drift_sweeps: int = 4  # over which the particles' mean is watched
    significant_drift: float = 4.0  # standard errors
    most_sweeps_while_drifting: int = 35
    redraws_per_sweep: int = 2
    useful_redraws: float = 0.002  # the share of particles that redraws must move to stay in use

    # Surveying. Masses are in units of 1/√ess, in which the share of draws in a 2.5% tail has an error of 0.16.
    tolerated_mass: float = 0.1  # in the outskirts. More must be gone once they are covered, or the verdict fails
    negligible_mass: float = 0.015  # which needs no cover
    surveyors: tuple[int, int] = (128, 4)  # in each population: a constant, and for each entry of a covariance
    surveyor_limits: tuple[int, int] = (8, 1024)  # however small the budget, and however many the dimensions
    share_for_surveying: float = 0.25  # of the evaluations that are left, for a short survey
    short_survey: int = 4  # sweeps, if none finds any mass
    long_survey: int = 9
    cover_share: float = 0.15  # of proposals
    most_covers: int = 4
    gross_mass: float = 0.2  # as a plain share of what the particles hold. They then catch up, and refine again
    jumps_to_catch_up: int = 16
    most_catch_ups: int = 2
    hands_over: bool = False  # to another sampler, rather than cover more than the tolerated mass

    # Chains, in both populations together.
    few_chains: int = 8
    many_chains: int = 32  # as cheap as a few when they are one batch of a torch model
    ess_for_many_chains: int = 2000  # with less, each would be too short
    shortest_chain: int = 110  # R-hat needs about 100 effective draws from each
    shortest_judged_chain: int = 8  # drawn even past the budget, so that there is something to judge
    margin: float = 1.1  # on the estimated shortfall, so that one more stretch is usually the last
    lengthening: tuple[float, float] = (1.2, 2.5)  # at a time: less is not worth a review, and more may overshoot
    # These four are multiples of the length that independent draws would need.
    longest_chain: float = 40
    length_for_forecast: float = 4  # before which the shortfall is too noisy to give up on
    hopeless_length: float = 120
    length_after_stray: float = 4  # in which a lone far draw shows itself as a mode or as a tail

    # When the populations differ. A discrepancy of 1 is gross: see `agreement`.
    gross_discrepancy: float = 1.0  # they start again, with more particles
    reported_discrepancy: float = 0.5  # the verdict fails
    slight_discrepancy: float = 0.2  # they learn from each other
    most_rounds: int = 3
    particle_growth: int = 2  # from one round to the next
    cost_of_a_round: float = 2.0  # over all that went before it

    # When the chains mix too slowly, the mixture is fitted again, to their draws.
    shortfall_for_refit: float = 4.0
    most_refits: int = 2
    lesson_rows_per_distant_draw: int = 5  # so that a small mode gets a component of its own
    cost_of_a_refit: float = 0.5  # over all that went before it
    refit_evaluations_per_ess: float = 6.0  # and at least this many
    length_after_refit: float = 1.5  # the next chains run this much longer before their first review
    reported_width_shortfall: float = 4.0  # the verdict fails: a width is known half as well as was asked
    reported_mode_shortfall: float = 1.5  # likewise where a small distant mode sets it, and may be most of it


SCHEDULE = Schedule()
