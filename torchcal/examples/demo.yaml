problem: torchcal.examples.alpha_calcium:build
arguments:
  target: 44
  cut_degrees: 90
ess: 2000
seed: 0
