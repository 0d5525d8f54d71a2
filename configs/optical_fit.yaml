problem: torchcal.reactions.global_fit:problem
arguments:
  entries: exfor # your EXFOR folder or archive; a relative path starts from this file's folder
  subentries: ["10871", "13685002"] # entries or subentries; leave out for all
  form: koning_delaroche # or chapel_hill, whitehead_lim_holt
  free: [v1_0, rv_0, av_0, d1_0, rd_0]
  errors: correlated # or reported
  # compound: fitted # to fit neutrons below 10 MeV too
method: hmc
ess: 400
seed: 0
